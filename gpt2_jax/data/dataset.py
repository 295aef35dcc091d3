"""What training and evaluation open: a corpus as training and held-out sequences."""

import dataclasses
import hashlib
import os
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from gpt2_jax.config import default_config
from gpt2_jax.data import corpus as corpora
from gpt2_jax.data import files
from gpt2_jax.data.cache import Cached
from gpt2_jax.data.corpus import Corpus
from gpt2_jax.data.dialogue import DEFAULT_TEMPLATE
from gpt2_jax.data.parts import Options
from gpt2_jax.data.readers import tfds
from gpt2_jax.data.split import Batch, Split, document_starts
from gpt2_jax.errors import UserError, notice
from gpt2_jax.storage.cache import cache_folder
from gpt2_jax.tokenizer import Tokenizer

__all__ = [
    "Batch",
    "Dataset",
    "Split",
    "check_paths",
    "open_corpus",
    "open_dataset",
    "training_texts",
]

MIN_HELD_OUT = 32  # tokens
_SAMPLE_PIECES, _PIECE = 20_000, 1000


@dataclasses.dataclass(frozen=True)
class Dataset:
    train: Split
    validation: Split | None
    fingerprint: str  # of the tokens, their mask and the hold-out; run folders store it
    files: int
    documents: int
    template: dict[str, str] | None


def check_paths(data: ConfigDict) -> None:
    """Refuses missing and empty files, without reading any."""
    for path in map(os.fspath, (data.train, data.validation)):
        is_local = path and not path.startswith(tfds.PREFIX)
        if is_local and not any(file.stat().st_size for file in files.find(path).files):
            raise UserError(f"{path} is empty. Check that it was copied or saved completely.")


def open_dataset(data: ConfigDict, tokenizer: Tokenizer) -> Dataset:
    check_paths(data)
    if not data.train:
        notice("No data.train is given, so this trains on Python's reference text.")
    corpus, held_out = _corpora(data)
    cached = corpora.tokenized(corpus, tokenizer, cache_root(data))
    validation, cut = None, len(cached.ids)
    if held_out:
        other = corpora.tokenized(held_out, tokenizer, cache_root(data))
        if other.digest == cached.digest:
            raise UserError(
                f"data.validation ({held_out.name}) holds the same text as data.train. Give other "
                "text, or leave it empty to hold out a part of data.train."
            )
        validation = _split(other, slice(None), data, tokenizer)
    elif data.validation_fraction:
        cut = _held_out_start(cached, data.validation_fraction, tokenizer.eot_id)
        if cut < len(cached.ids):
            validation = _split(cached, slice(cut, None), data, tokenizer)
        else:
            notice(f"{corpus.name} is too small to hold out a part, so there is no validation.")
    train = _split(cached, slice(cut), data, tokenizer)
    if train.shortened:
        notice(
            f"{train.shortened:,} example(s) are longer than data.seq_len={data.seq_len}, and lose "
            "their oldest turns or the start of their prompt."
        )
    fingerprint = hashlib.sha256(f"{cached.digest} {cut}".encode()).hexdigest()
    template = dict(DEFAULT_TEMPLATE) if cached.is_dialogue else None
    return Dataset(train, validation, fingerprint, len(corpus.files), cached.documents, template)


def open_corpus(
    path: str | os.PathLike[str],
    tokenizer: Tokenizer,
    data: ConfigDict | None = None,
    held_out: bool = True,
) -> Split:
    """All of a corpus. Of a source with its own splits, the held-out or the training one."""
    data = default_config().data if data is None else data
    corpus = corpora.locate(os.fspath(path), reading_options(data, held_out))
    return _split(
        corpora.tokenized(corpus, tokenizer, cache_root(data)), slice(None), data, tokenizer
    )


def training_texts(data: ConfigDict) -> Iterator[str]:
    """An even sample of the corpus, of at most 20 million characters, the same every time."""
    parts = (part for _, parts in corpora.sources(_corpora(data)[0], None) for part in parts)
    sample: list[str] = []
    draw = random.Random(0).random  # the one method whose values Python promises to keep
    for seen, piece in enumerate(_pieces(str(part.content) for part in parts), 1):
        if seen <= _SAMPLE_PIECES:
            sample.append(piece)
        elif (place := int(draw() * seen)) < _SAMPLE_PIECES:
            sample[place] = piece
    return iter(sample)


def _pieces(texts: Iterator[str]) -> Iterator[str]:
    rest = ""
    for text in texts:
        rest += text + "\n"
        whole = len(rest) - len(rest) % _PIECE
        yield from (rest[i : i + _PIECE] for i in range(0, whole, _PIECE))
        rest = rest[whole:]
    yield rest


def reading_options(data: ConfigDict, held_out: bool = False) -> Options:
    return Options(data.encoding, data.documents, data.column, data.prompt_column, held_out)


def cache_root(data: ConfigDict) -> Path:
    return Path(data.cache_dir).expanduser() if data.cache_dir else cache_folder("tokens")


def _corpora(data: ConfigDict) -> tuple[Corpus, Corpus | None]:
    """The training and validation corpora. A file that both name stays in one of them."""
    train = corpora.locate(os.fspath(data.train), reading_options(data))
    if not data.validation:
        return train, None
    held_out = corpora.locate(os.fspath(data.validation), reading_options(data, held_out=True))
    if train.generate or held_out.generate:
        return train, held_out
    if (rest := without(train, held_out.files, "data.validation")).files:
        return rest, held_out
    rest = without(held_out, train.files, "data.train")
    return train, rest if rest.files else held_out


def without(corpus: Corpus, others: list[Path], owner: str) -> Corpus:
    taken = {file.resolve() for file in others}
    rest = [file for file in corpus.files if file.resolve() not in taken]
    if 0 < len(rest) < len(corpus.files):
        count = len(corpus.files) - len(rest)
        notice(f"Left out {count:,} file(s) of {corpus.name} that {owner} names too.")
    return dataclasses.replace(corpus, files=rest)


def _split(cached: Cached, part: slice, data: ConfigDict, tokenizer: Tokenizer) -> Split:
    flags = None if cached.flags is None else cached.flags[part]
    return Split(cached.ids[part], flags, data.seq_len, tokenizer.eot_id)


def _held_out_start(cached: Cached, fraction: float, eot_id: int) -> int:
    """Where the held-out end begins, or the corpus's length. Resumed runs depend on this value."""
    size = len(cached.ids)
    wanted = int(size * fraction)
    cut = size - wanted
    if cached.flags is not None:
        starts = document_starts(cached.flags)[1:]
    else:
        # Text is cut between documents if some end near enough, and otherwise inside one.
        reach = min(wanted // 5, cut // 2, 1 << 20)
        starts = np.flatnonzero(cached.ids[cut - reach : cut + reach] == eot_id) + cut - reach + 1
        starts = starts if starts.size else np.array([cut])
    if wanted < MIN_HELD_OUT or cut < MIN_HELD_OUT or not starts.size:
        return size
    return int(starts[np.argmin(np.abs(starts - cut))])
