"""The one way in: from what `data.train` names, through the right readers, to cached tokens."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from tqdm import tqdm

from gpt2_jax.data import cache, files, rows
from gpt2_jax.data.dialogue import DEFAULT_TEMPLATE
from gpt2_jax.data.encode import Tokens, encode
from gpt2_jax.data.parts import Options, Part, Then
from gpt2_jax.data.readers import delimited, json_rows, parquet, text, tfds, token_files
from gpt2_jax.errors import UserError, notice
from gpt2_jax.tokenizer import Tokenizer

# Part of a cache's key: raise it when a reader starts to give other tokens for the same file.
_READERS_VERSION = 1
_QUICK_BYTES = 1 << 21  # too quickly read for a progress bar
_TOKEN_READERS = {
    "npz": token_files.read_npz,
    "bin": token_files.read_bin,
    "tfrecord": token_files.read_tfrecord,
}


@dataclasses.dataclass(frozen=True)
class Corpus:
    name: str
    options: Options
    files: list[Path]
    # For a source that is not read file by file: its parts, and what beside its files names them.
    generate: Callable[[], Iterator[Part]] | None = None
    identity: str = ""


def locate(path: str, options: Options) -> Corpus:
    """An empty path means Python's reference text."""
    if not path:
        from pydoc_data.topics import topics

        texts = [topics[name] for name in sorted(topics)]
        name = "Python's reference text"

        def generate() -> Iterator[Part]:
            return (part for one in texts for part in text.split([one], options.documents, name))

        return Corpus(name, options, [], generate, "\0".join(texts))
    if path.startswith(tfds.PREFIX):
        found = tfds.locate(path, options)
        return Corpus(
            path, options, found.files, lambda: rows.parts(found.rows(), options), found.identity
        )
    taken, others = files.find(path)
    if others:
        notice(
            f"Passed over {len(others):,} file(s) in {path} that are hidden, of no known format, "
            f"or part of a run or cache, such as {others[0].name}."
        )
    return Corpus(path, options, taken)


def tokenized(corpus: Corpus, tokenizer: Tokenizer, root: Path) -> cache.Cached:
    stamps = [cache.stamp(file) for file in corpus.files]
    contents = [(files.format_of(file), cache.content_digest(file, root)) for file in corpus.files]
    options = dataclasses.asdict(corpus.options)
    if not any(kind in ("json", "jsonl") for kind, _ in contents):
        del options["held_out"]  # so that evaluation finds what training has cached
    key = [cache.FORMAT, _READERS_VERSION, tokenizer.fingerprint, options, DEFAULT_TEMPLATE]
    digest = hashlib.sha256(json.dumps([*key, corpus.identity, contents]).encode()).hexdigest()

    def tokens() -> Iterator[Tokens]:
        yield from _encoded(corpus, tokenizer, sum(size for size, *_ in stamps))
        for file, stamp in zip(corpus.files, stamps, strict=True):
            if cache.stamp(file) != stamp:
                raise UserError(f"{file} changed while it was read. Run again when it is complete.")

    return cache.obtain(root / digest[:32], tokens, tokenizer)


def _encoded(corpus: Corpus, tokenizer: Tokenizer, size: int) -> Iterator[Tokens]:
    count = 0
    with tqdm(
        desc="Tokenizing",
        total=None if corpus.generate else size,
        unit=" parts" if corpus.generate else "B",
        unit_scale=True,
        disable=size < _QUICK_BYTES,
        mininterval=0.2 if sys.stderr.isatty() else 15,
    ) as bar:
        for block in encode(_all_alike(sources(corpus, tokenizer, bar.update)), tokenizer):
            count += len(block.ids)
            yield block
    if count < 2:
        raise UserError(f"{corpus.name} holds no text to learn from. Check that it is complete.")


def _all_alike(
    named: Iterator[tuple[str, Iterator[Part]]],
) -> Iterator[tuple[str, Iterator[Part]]]:
    """Text is packed and masked data is padded, so a corpus cannot hold both."""
    first: dict[bool, str] = {}

    def checked(name: str, parts: Iterator[Part]) -> Iterator[Part]:
        for part in parts:
            first.setdefault(part.flags is None, name)
            if len(first) > 1:
                raise UserError(
                    f"{first[False]} holds dialogues or prompts and {first[True]} holds plain "
                    "text. Give one kind at a time, with a pattern such as 'data/*.jsonl'."
                )
            yield part

    return ((name, checked(name, parts)) for name, parts in named)


def sources(
    corpus: Corpus, tokenizer: Tokenizer | None, advance: Callable[[int], object] = int
) -> Iterator[tuple[str, Iterator[Part]]]:
    """Each file's name and parts. `advance` is told of the bytes read."""
    if corpus.generate:
        yield corpus.name, _counted(corpus.generate(), advance)
    else:
        for file in corpus.files:
            yield str(file), _file_parts(file, corpus.options, tokenizer, advance)


def _counted(parts: Iterator[Part], advance: Callable[[int], object]) -> Iterator[Part]:
    for part in parts:
        advance(1)
        yield part


def _file_parts(
    file: Path, options: Options, tokenizer: Tokenizer | None, advance: Callable[[int], object]
) -> Iterator[Part]:
    done, size = 0, file.stat().st_size
    with files.opened(file) as stored, contextlib.ExitStack() as stack:
        stream = files.unpacked(file, stored)
        for i, part in enumerate(_read(file, stream, options, tokenizer, stack) if size else ()):
            yield part
            if part.then is Then.MORE or i % 64 == 0:
                advance(stored.tell() - done)
                done = stored.tell()
    advance(size - done)


def _read(
    file: Path,
    stream: IO[bytes],
    options: Options,
    tokenizer: Tokenizer | None,
    stack: contextlib.ExitStack,
) -> Iterator[Part]:
    kind = files.format_of(file) or "text"
    if options.prompt_column and (kind == "text" or kind in _TOKEN_READERS):
        raise UserError(
            f"{file} has no columns, so data.prompt_column cannot apply. Unset it, or give a table."
        )
    if kind in _TOKEN_READERS:
        if tokenizer is None:
            raise UserError(f"{file} holds ids. To learn a vocabulary, give the text instead.")
        return _TOKEN_READERS[kind](file, stream, tokenizer)
    if kind == "parquet":
        return rows.parts(parquet.read(file, stream, options), options)
    source = stack.enter_context(contextlib.closing(files.Text(file, stream, options.encoding)))
    if kind in ("csv", "tsv"):
        return rows.parts(delimited.read(source, options, "," if kind == "csv" else "\t"), options)
    if kind in ("json", "jsonl"):
        return rows.parts(json_rows.read(source, options, kind == "jsonl"), options)
    return text.split(iter(functools.partial(source.read, text.BLOCK), ""), options.documents, file)
