"""Defines the interface that every task's training and held-out examples share."""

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
    """Holds training or held-out examples. The objective's `encode` makes tokens and labels."""

    sequences: int  # how many there are; an update takes `train.batch_size` of them
    tokens: int
    seq_len: int
    examples: bool = True  # whether each stands alone, so several may be packed into a row
    masked: bool = True  # whether some tokens are left out of the language loss
    shortened: int = 0  # how many examples are truncated to fit `seq_len`
    # With `data.weights`: each source's weight, and where each source starts and the last ends.
    weights: tuple[float, ...] = ()
    starts: Sequence[int] = ()

    @abc.abstractmethod
    def with_seq_len(self, seq_len: int) -> "Examples": ...

    @abc.abstractmethod
    def lengths(self) -> np.ndarray:
        """Returns the length of each example's longest sequence, in positions."""

    def sizes(self) -> np.ndarray:
        """Returns the total length of each example's sequences, in positions."""
        return self.lengths()

    @abc.abstractmethod
    def digest(self, indices: list[int]) -> bytes:
        """Returns a fingerprint that changes with these examples' tokens and labels.

        `Split` and `Mixture` cover only the first 256 of `indices`.
        """

    @abc.abstractmethod
    def shown(self, index: int, tokenizer: Tokenizer) -> str:
        """Returns one example as text, for `--check_dataset`."""

    def drawn(self, step: int, batch_size: int, seed: int) -> list[int]:
        """Returns the indices of the examples in a step's batch. Steps count from 1."""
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
        """Returns the indices of at most `most` evenly spaced examples to validate on."""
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
    """Returns the source to draw from at `place`, and how many draws it has had before.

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
    """Returns at most `most` evenly spaced indices from range(count)."""
    return np.linspace(0, count - 1, min(most, count)).round().astype(int).tolist()


def shuffled(place: int, size: int, seed: int, epoch: int) -> int:
    """Returns the index at `place` in an epoch's shuffle of range(size), without storing it.

    The permutation is a Feistel network, applied again until the result is in range. Resumed runs
    depend on its exact values.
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
