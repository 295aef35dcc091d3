"""Combines several sources into one set of sequences, and gives each source its read options."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from gpt2_jax.config.keys import DataConfig
from gpt2_jax.data import contents, notices, rows, templates
from gpt2_jax.data import corpus as corpora
from gpt2_jax.data.base import Examples
from gpt2_jax.data.options import reading_options
from gpt2_jax.data.split import Split
from gpt2_jax.tokenizer import Tokenizer

_FIRST_ROWS = 50


def each_source(data: DataConfig) -> list[DataConfig]:
    """Returns a copy of `data` for each of its sources.

    The keys that name fields apply to the sources that have those fields, or to all if none has.
    """
    each = [dataclasses.replace(data, train=path) for path in data.sources or [""]]
    if len(each) == 1 or not (named := templates.named_fields(reading_options(data))):
        return each
    fitting = [_has_fields(one, named) for one in each]
    return [
        one if fits or not any(fitting) else _without_fields(one)
        for one, fits in zip(each, fitting, strict=True)
    ]


def _without_fields(data: DataConfig) -> DataConfig:
    return dataclasses.replace(data, template="", column="", prompt_column="")


def _has_fields(data: DataConfig, names: list[str]) -> bool:
    with notices.kept(shown=False):
        corpus = corpora.locate(data.path, reading_options(_without_fields(data)))
        if not corpus.is_files:
            return True
        for source, reader, _ in contents.opened(corpus.entries, reading_options(data)):
            first = itertools.islice(contents.rows(source, reader), _FIRST_ROWS * bool(reader.rows))
            for _, cells in first:
                if all(rows.find(cells, name) is not rows.MISSING for name in names):
                    return True
    return False


class Mixture(Examples):
    """Joins the sequences of several sources, numbered one source after another."""

    def __init__(self, splits: Sequence[Split], weights: Sequence[float] = ()) -> None:
        self._splits, self.weights = splits, tuple(weights)
        self.starts = [0, *itertools.accumulate(split.sequences for split in splits)]
        self.sequences, self.seq_len = self.starts[-1], splits[0].seq_len
        self.tokens = sum(split.tokens for split in splits)
        self.shortened = sum(split.shortened for split in splits)
        self.examples = self.masked = any(split.masked for split in splits)

    def _place(self, index: int) -> tuple[Split, int]:
        source = bisect.bisect_right(self.starts, index) - 1
        return self._splits[source], index - self.starts[source]

    def with_seq_len(self, seq_len: int) -> "Mixture":
        return Mixture([split.with_seq_len(seq_len) for split in self._splits], self.weights)

    def lengths(self) -> np.ndarray:
        return np.concatenate([split.lengths() for split in self._splits])

    def digest(self, indices: list[int]) -> bytes:
        return b"".join(split.digest([own]) for split, own in map(self._place, indices[:256]))

    def shown(self, index: int, tokenizer: Tokenizer) -> str:
        split, own = self._place(index)
        return split.shown(own, tokenizer)

    def sequence(self, index: int, fill: bool) -> tuple[np.ndarray, np.ndarray]:
        split, own = self._place(index)
        return split.sequence(own, fill)

    def prompt_and_answer(self, index: int) -> tuple[list[int], list[int]]:
        split, own = self._place(index)
        return split.prompt_and_answer(own)

    def streams(self) -> list[np.ndarray]:
        return [split.stream() for split in self._splits]
