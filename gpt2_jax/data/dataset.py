"""What training and evaluation open: a corpus as training and held-out sequences."""

import dataclasses
import hashlib
import itertools
import os
import random
from collections.abc import Iterator

from ml_collections import ConfigDict

from gpt2_jax.config import default_config
from gpt2_jax.data import contents, files, holdout, memory, notices, templates
from gpt2_jax.data import corpus as corpora
from gpt2_jax.data.base import Examples
from gpt2_jax.data.cache import Cached
from gpt2_jax.data.corpus import Corpus
from gpt2_jax.data.dialogue import DEFAULT_TEMPLATE
from gpt2_jax.data.files import Entry
from gpt2_jax.data.notices import notice
from gpt2_jax.data.options import cache_root, reading_options
from gpt2_jax.data.parts import NEWEST, Then
from gpt2_jax.data.readers import tfds
from gpt2_jax.data.split import Batch, Split
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import Tokenizer
from gpt2_jax.weights.source import Source
from gpt2_jax.weights.task import Task

__all__ = [
    "Batch",
    "Dataset",
    "Split",
    "check_paths",
    "corpora_of",
    "holds_rows",
    "open_corpus",
    "open_dataset",
    "training_texts",
]

_SAMPLE_PIECES, _PIECE = 20_000, 1000
# Text counts as rows if it begins with this many documents, in at most this many characters each.
_MANY_DOCUMENTS, _SHORT_DOCUMENT = 50, 3000


@dataclasses.dataclass(frozen=True)
class Dataset:
    train: Examples
    validation: Examples | None
    fingerprint: str  # of the tokens, their mask and the hold-out; run folders store it
    files: int
    documents: int
    template: templates.Record | None  # what made the rows into text
    reading: int = NEWEST  # the version of the reading that gave these batches
    examples: bool = False  # what data.examples came to
    task: Task | None = None  # what a head is to learn from it
    start_token: bool = False  # whether its examples begin with one

    def teaching(self, source: Source) -> Source:
        """Returns the model with the record of how this data is read, for every later use."""
        template = self.template or source.template
        return dataclasses.replace(
            source, template=template, start_token=self.start_token, task=self.task
        )

    def with_seq_len(self, seq_len: int) -> "Dataset":
        """The same tokens and hold-out, in sequences of another length."""
        if seq_len == self.train.seq_len:
            return self
        validation = self.validation.with_seq_len(seq_len) if self.validation else None
        train = _announced(self.train.with_seq_len(seq_len))
        return dataclasses.replace(self, train=train, validation=validation)


def check_paths(data: ConfigDict) -> None:
    """Refuses bad reading keys, and missing and empty files, without reading any."""
    reading_options(data)
    cache_root(data)
    for path, held_out in ((os.fspath(data.train), False), (os.fspath(data.validation), True)):
        if path and not path.startswith(tfds.PREFIX):
            found = files.find(path, held_out=held_out)
            if not any(file.stat().st_size for file in found.files):
                raise UserError(f"{path} is empty. Check that it was copied or saved completely.")


def open_dataset(data: ConfigDict, tokenizer: Tokenizer, reading: int = NEWEST) -> Dataset:
    """Tokenizes, or finds in the cache, what `data.train` and `data.validation` name.

    Args:
      data: `config.data`. If `examples` is None, rows are examples and other text is not.
      tokenizer: the model's.
      reading: the version of the reading. A run resumes with the one that it has recorded.
    """
    check_paths(data)
    if not data.train:
        notice("No data.train is given, so this trains on Python's reference text.")
    if data.examples is None:
        data = ConfigDict({**data, "examples": holds_rows(data)}, type_safe=False)
    root, (corpus, *held_out) = cache_root(data), corpora_of(data, reading)
    cached = corpora.tokenized(corpus, tokenizer, root)
    template = dict(DEFAULT_TEMPLATE) if cached.is_dialogue else cached.facts.get("template")
    validation, cut, drawn = None, len(cached.ids), None
    if held_out:
        other = corpora.tokenized(held_out[0], tokenizer, root)
        if other.digest == cached.digest:
            raise UserError(
                f"data.validation ({held_out[0].name}) holds the same text as data.train. Give "
                "other text, or leave it empty to hold out a part of data.train."
            )
        validation = _split(other, slice(None), data, tokenizer)
    elif fraction := _fraction(data):
        if data.holdout == "random":
            drawn = holdout.at_random(cached, fraction, tokenizer, root)
        if drawn:
            cached, cut = drawn
        elif data.holdout != "random" or cached.flags is None:
            cut = holdout.end_start(cached, fraction, tokenizer.eot_id)
        if cut < len(cached.ids):
            validation = _split(cached, slice(cut, None), data, tokenizer)
        else:
            notice(f"{corpus.name} is too small to hold out a part, so there is no validation.")
    return Dataset(
        _announced(_split(cached, slice(cut), data, tokenizer)),
        validation,
        hashlib.sha256(f"{cached.digest} {cut}".encode()).hexdigest(),
        len(corpus.entries),
        cached.documents,
        template,
        reading=reading,
        examples=bool(data.examples),
    )


def _fraction(data: ConfigDict) -> float:
    given = data.validation_fraction
    return default_config().data.validation_fraction if given is None else given


def open_corpus(
    source: object, tokenizer: Tokenizer, data: ConfigDict | None = None, held_out: bool = True
) -> Split:
    """All of a path, or of data in memory. Of one with splits, the held-out or the training one."""
    data = default_config().data if data is None else data
    corpus = corpora.locate(memory.stored(source, data), reading_options(data, held_out))
    cached = corpora.tokenized(corpus, tokenizer, cache_root(data))
    return _split(cached, slice(None), data, tokenizer)


def holds_rows(data: ConfigDict) -> bool:
    """Whether `data.train` is rows or many short texts, and not running text or a file of ids."""
    with notices.kept(shown=False):
        corpus = corpora.locate(os.fspath(data.train), reading_options(data))
        if not corpus.is_files:
            return corpus.rows is not None
        for _, reader, _ in contents.opened(corpus.entries, corpus.options):
            if reader.rows or reader.ids:
                return reader.rows is not None
        if data.documents != "file" or data.template:
            return True
        count, size = 0, 0
        for part in itertools.chain.from_iterable(p for _, p in corpora.sources(corpus, None)):
            count, size = count + (part.then is Then.END), size + len(part.content)
            if count == _MANY_DOCUMENTS or size > _MANY_DOCUMENTS * _SHORT_DOCUMENT:
                break
        return count == _MANY_DOCUMENTS and size <= _MANY_DOCUMENTS * _SHORT_DOCUMENT


def training_texts(data: ConfigDict) -> Iterator[str]:
    """An even sample of the corpus, of at most 20 million characters, the same every time."""
    parts = (part for _, parts in corpora.sources(corpora_of(data)[0], None) for part in parts)
    texts = (part.content for part in parts if isinstance(part.content, str))
    sample: list[str] = []
    draw = random.Random(0).random  # the one method whose values Python promises to keep
    for seen, piece in enumerate(_pieces(texts), 1):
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


def corpora_of(data: ConfigDict, version: int = NEWEST) -> list[Corpus]:
    """The training corpus, and the one for validation if there is one.

    A file that both name stays in one of them.
    """
    train = corpora.locate(os.fspath(data.train), reading_options(data, False, version))
    options = reading_options(data, True, version)
    if not data.validation:
        if not train.validation:
            return [train]
        first, *more = (entry.name for entry in train.validation)
        name = first + f" and {len(more):,} more" * bool(more)
        notice(f"Validating on the data set's own split, {name}.")
        return [train, Corpus(name, options, train.validation)]
    held_out = corpora.locate(os.fspath(data.validation), options)
    if not train.is_files or not held_out.is_files:
        return [train, held_out]
    if (rest := without(train, held_out.entries, "data.validation")).entries:
        return [rest, held_out]
    rest = without(held_out, train.entries, "data.train")
    return [train, rest if rest.entries else held_out]


def without(corpus: Corpus, others: list[Entry], owner: str) -> Corpus:
    taken = {(entry.path.resolve(), entry.member) for entry in others}
    rest = [entry for entry in corpus.entries if (entry.path.resolve(), entry.member) not in taken]
    if 0 < len(rest) < len(corpus.entries):
        count = len(corpus.entries) - len(rest)
        notice(f"Left out {count:,} file(s) of {corpus.name} that {owner} names too.")
    return dataclasses.replace(corpus, entries=rest)


def _split(cached: Cached, part: slice, data: ConfigDict, tokenizer: Tokenizer) -> Split:
    flags = None if cached.flags is None else cached.flags[part]
    return Split(cached.ids[part], flags, data.seq_len, tokenizer.eot_id)


def _announced(train: Examples) -> Examples:
    if isinstance(train, Split) and train.shortened:
        notice(
            f"{train.shortened:,} example(s) are longer than data.seq_len={train.seq_len}, and "
            "lose their oldest turns or the start of their prompt."
        )
    return train
