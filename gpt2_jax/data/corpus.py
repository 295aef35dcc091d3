"""Takes what `data.train` names through readers and layouts to cached tokens."""

import dataclasses
import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gpt2_jax.data import cache, contents, examples, files, notices, tables
from gpt2_jax.data.dialogue import DEFAULT_TEMPLATE
from gpt2_jax.data.encode import Encoded, encode
from gpt2_jax.data.files import Entry
from gpt2_jax.data.layouts import table
from gpt2_jax.data.layouts.base import Layout
from gpt2_jax.data.notices import notice
from gpt2_jax.data.parts import Part, ReadOptions, Then
from gpt2_jax.data.readers import text, tfds
from gpt2_jax.data.readers.table import READERS
from gpt2_jax.data.rows import Row
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import Tokenizer

# Part of a cache's key: raise it when the same file and options start to give another cache.
_CACHE_REVISION = 2
QUICK_BYTES = 1 << 21  # a smaller corpus is read too quickly to need a progress bar

Named = tuple[str, Iterator[Part]]  # a file's name and parts


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Describes a data source: its files, rows or texts, and the options for reading them."""

    name: str
    options: ReadOptions
    entries: list[Entry]
    validation: list[Entry] = dataclasses.field(default_factory=list)  # its own validation split
    # For a source that is not read file by file: its rows or its texts, and a string that
    # identifies them in the cache key, beside its files.
    rows: Callable[[], Iterator[Row]] | None = None
    texts: list[str] | None = None
    identity: str = ""
    layout: table.ChooseLayout = table.choose  # any other value must be reflected in `identity`

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(entry.path for entry in self.entries))

    @property
    def is_files(self) -> bool:
        return self.rows is None and self.texts is None

    def formats(self) -> list[str | None]:
        return [files.format_of(entry.name) for entry in self.entries]


def locate(path: str, options: ReadOptions, ignored: Path | None = None) -> Corpus:
    """Returns the corpus at `path`, or Python's reference text for an empty path.

    `ignored` is as for `files.find`.
    """
    if not path:
        from pydoc_data.topics import topics

        texts = [topics[name] for name in sorted(topics)]
        return Corpus(
            "Python's reference text", options, [], texts=texts, identity="\0".join(texts)
        )
    if path.startswith(tfds.PREFIX):
        found = tfds.locate(path, options)
        entries = [Entry(file) for file in found.files]
        return Corpus(path, options, entries, rows=found.rows, identity=found.identity)
    entries, validation, others = files.find(path, options.held_out, ignored)
    if others:
        names = sorted(Path(entry.name).name for entry in others)
        shown = sorted(names, key=lambda name: not files.format_of(name))[:3]
        notice(
            f"Passed over {len(others):,} file(s) in {path}, such as {', '.join(shown)}. They are "
            "hidden, of no known format, about the data, another split of it, or part of a run or "
            "cache."
        )
    corpus = Corpus(path, options, entries, validation)
    _check_column(corpus)
    return corpus


def _check_column(corpus: Corpus) -> None:
    """Refuses `data.column` for a training corpus in which no file has columns.

    A text file beside a table, or in held-out data, only gets a notice when it is read.
    """
    options = corpus.options
    if options.held_out or options.names:
        return
    has_rows = any(kind and READERS[kind].rows for kind in corpus.formats())
    has_rows |= any(files.is_script(entry.name) for entry in corpus.entries)
    if options.column.casefold() not in ("", "text") and not has_rows:
        raise UserError(
            f"{corpus.name} has no columns, so data.column={options.column} cannot apply. Unset "
            "it, or if this is a table, end its name in .csv, .tsv or .jsonl."
        )


def key(corpus: Corpus, tokenizer: Tokenizer, root: Path) -> str:
    """Returns a corpus's cache key, which hashes its bytes, read options and tokenizer."""
    digests = {file: cache.content_digest(file, root) for file in corpus.files}
    held = [
        (kind, digests[entry.path], entry.member, files.is_script(entry.name))
        for kind, entry in zip(corpus.formats(), corpus.entries, strict=True)
    ]
    options = dataclasses.asdict(corpus.options)
    if not {"json", "jsonl"}.intersection(corpus.formats()):
        del options["held_out"]  # so that evaluation finds what training has cached
    parts = [cache.FORMAT, _CACHE_REVISION, tokenizer.fingerprint, options, DEFAULT_TEMPLATE]
    parts += [tokenizer.start_id, corpus.identity, held]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def tokenized(corpus: Corpus, tokenizer: Tokenizer, root: Path) -> cache.Cached:
    """Returns the corpus's cached tokens, tokenizing it first if needed.

    The cache's facts are "name", "notices" and "template", the record of the first template used.
    """
    stamps = {file: cache.stamp(file) for file in corpus.files}
    facts: dict[str, Any] = {}

    def chosen(layout: Layout) -> None:
        if layout.template:
            facts.setdefault("template", layout.template.record())

    def tokens() -> Iterator[Encoded]:
        with notices.kept(shown=True) as said:
            yield from _encoded(corpus, tokenizer, sum(s[0] for s in stamps.values()), chosen)
        facts.update(name=corpus.name, notices=list(said.values()))
        for file, stamp in stamps.items():
            if cache.stamp(file) != stamp:
                raise UserError(f"{file} changed while it was read. Run again when it is complete.")

    blocks = tokens()
    try:
        folder = root / key(corpus, tokenizer, root)
        cached = cache.obtain(folder, lambda: blocks, tokenizer, facts)
    finally:
        blocks.close()  # type: ignore[attr-defined]
    if not facts:
        for message in cached.facts.get("notices", []):
            notice(_renamed(message, cached.facts["name"], corpus.name))
    return cached


def _renamed(message: str, old: str, new: str) -> str:
    """Puts the current name in a cached notice, since the bytes may have had another name."""
    return message.replace(old, new, 1) if Path(old).suffix else message


def _encoded(
    corpus: Corpus, tokenizer: Tokenizer, size: int, chosen: Callable[[Layout], object]
) -> Iterator[Encoded]:
    count, is_open = 0, not getattr(sys.stderr, "closed", sys.stderr is None)
    with tqdm(
        desc="Tokenizing",
        total=size if corpus.is_files else None,
        unit="B" if corpus.is_files else " parts",
        unit_scale=True,
        disable=size < QUICK_BYTES or not is_open,
        mininterval=0.2 if is_open and sys.stderr.isatty() else 15,
    ) as bar:
        named = sources(corpus, tokenizer, chosen, lambda done: bar.update(max(0, done - bar.n)))
        for block in encode(_all_alike(named), tokenizer):
            count += len(block.ids)
            yield block
        bar.update(max(0, (bar.total or 0) - bar.n))
    if count < 2:
        raise UserError(f"{corpus.name} holds no text to learn from. Check that it is complete.")


def _all_alike(named: Iterator[Named]) -> Iterator[Named]:
    """Refuses a corpus that mixes running text, which has no loss mask, with masked examples."""
    first: dict[bool, str] = {}

    def checked(name: str, parts: Iterator[Part]) -> Iterator[Part]:
        for part in parts:
            first.setdefault(part.flags is None, name)
            if len(first) > 1:
                raise UserError(
                    f"{first[False]} holds dialogues or prompts and {first[True]} holds plain "
                    "text. Give one kind at a time, with a pattern such as 'data/*.jsonl', or set "
                    "data.examples, which makes each text an example too."
                )
            yield part

    return ((name, checked(name, parts)) for name, parts in named)


def sources(
    corpus: Corpus,
    tokenizer: Tokenizer | None,
    chosen: Callable[[Layout], object] = id,
    reached: Callable[[int], object] = int,
) -> Iterator[Named]:
    """Yields each file's name and parts. Without a tokenizer, only text can be read.

    `chosen` is called with each table's layout, and `reached` with the bytes read so far (the count
    of parts, for a source that is not read file by file).
    """
    for name, parts in _as_read(corpus, tokenizer, chosen, reached):
        if tokenizer and corpus.options.examples:
            parts = examples.separate(parts, tokenizer.eot_id)
        yield (
            name,
            examples.started(parts, tokenizer) if tokenizer else parts,
        )


def _as_read(
    corpus: Corpus,
    tokenizer: Tokenizer | None,
    chosen: Callable[[Layout], object],
    reached: Callable[[int], object],
) -> Iterator[Named]:
    name, options = corpus.name, corpus.options
    if corpus.texts is not None:
        yield name, (p for one in corpus.texts for p in text.split([one], options.documents, name))
    elif corpus.rows:
        parts = tables.parts(name, corpus.rows(), options, tokenizer, chosen, corpus.layout)
        yield name, _watched(parts, reached, None)
    else:
        for source, reader, place in contents.opened(corpus.entries, options):
            parts = contents.parts(source, reader, tokenizer, chosen, corpus.layout)
            yield source.name, _watched(parts, reached, place)


def _watched(
    parts: Iterator[Part], reached: Callable[[int], object], place: Callable[[], int] | None
) -> Iterator[Part]:
    for count, part in enumerate(parts):
        yield part
        if count % 64 == 0 or len(part.content) > 1 << 14 or part.then is Then.MORE:
            reached(place() if place else count)


def tables_of(corpus: Corpus) -> Iterator[Iterator[Row]]:
    """Yields an iterator over the rows of each file."""
    if corpus.rows:
        yield corpus.rows()
    elif corpus.texts is None:
        yield from (
            contents.rows(*one[:2]) for one in contents.opened(corpus.entries, corpus.options)
        )
