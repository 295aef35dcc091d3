"""What a run needs of the training or the held-out part of its data, whatever the task."""

import abc
import hashlib
import itertools
import math
import struct
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import Tokenizer


class Examples(abc.ABC):
    """Its objective's `encode` makes each into tokens and labels."""

    sequences: int  # how many there are; an update takes `train.batch_size` of them
    tokens: int
    seq_len: int
    examples: bool = True  # each stands alone, so several may share a row
    masked: bool = True  # whether some tokens are left out of the language loss
    shortened: int = 0  # those that lose context to fit
    # With `data.weights`: each source's weight, and where each begins and the last ends.
    weights: tuple[float, ...] = ()
    starts: Sequence[int] = ()

    @abc.abstractmethod
    def with_seq_len(self, seq_len: int) -> "Examples": ...

    @abc.abstractmethod
    def lengths(self) -> np.ndarray:
        """The positions that each one's longest sequence takes."""

    def sizes(self) -> np.ndarray:
        """The positions that all of each one's sequences take."""
        return self.lengths()

    @abc.abstractmethod
    def digest(self, indices: list[int]) -> bytes:
        """Equal only where these give the same tokens and labels."""

    @abc.abstractmethod
    def shown(self, index: int, tokenizer: Tokenizer) -> str:
        """One as text, for `--check_dataset`."""

    def drawn(self, step: int, batch_size: int, seed: int) -> list[int]:
        """The indices of a step's batch. Steps count from 1."""
        first = (int(step) - 1) * batch_size
        return [self._at(first + row, seed) for row in range(batch_size)]

    def _at(self, place: int, seed: int) -> int:
        start, stop = 0, self.sequences
        if self.weights:
            source, place = _turn(place, self.weights)
            start, stop = self.starts[source : source + 2]
        epoch, place = divmod(place, stop - start)
        return start + shuffled(place, stop - start, seed, epoch)

    def spread(self, most: int) -> list[int]:
        """The indices to validate on."""
        return spread(self.sequences, most)


def checked_weights(
    weights: Sequence[float], counts: Sequence[int]
) -> tuple[tuple[float, ...], list[int]]:
    """Returns `Examples.weights` and `starts` for sources of `counts` training examples."""
    if weights and 0 in counts:
        raise UserError(
            f"Source {counts.index(0) + 1} of the data is so small that all of it is held out, so "
            "data.weights cannot apply. Add rows to it, or give data.validation."
        )
    return tuple(weights), [0, *itertools.accumulate(counts)]


def _turn(place: int, weights: Sequence[float]) -> tuple[int, int]:
    """Returns the source whose turn it is at a place, and how many turns it has had before.

    Each source takes its share of the places that the sources before it leave, evenly spaced.
    """
    exact = list(map(Fraction, weights))
    for source, weight in enumerate(exact):
        share = weight / sum(exact[source:])
        if (had := math.floor(place * share)) < math.floor((place + 1) * share):
            break
        place -= had
    return source, had


def spread(count: int, most: int) -> list[int]:
    """At most `most` of `count` indices, evenly."""
    return np.linspace(0, count - 1, min(most, count)).round().astype(int).tolist()


def shuffled(place: int, size: int, seed: int, epoch: int) -> int:
    """The index at a place of a pass: a permutation of range(size) that needs no table.

    It is a Feistel network, applied again until the result is in range. Resumed runs depend on
    its exact values.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left, right = place >> half, place & low
        for turn in range(6):
            mixed = hashlib.blake2b(struct.pack("<4Q", seed, epoch, turn, right), digest_size=8)
            left, right = right, left ^ (int.from_bytes(mixed.digest(), "little") & low)
        place = left << half | right
        if place < size:
            return place
