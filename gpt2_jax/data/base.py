"""What a run needs of the training or the held-out part of its data, whatever the task."""

import abc
import hashlib
import struct

import numpy as np

from gpt2_jax.tokenizer import Tokenizer


class Examples(abc.ABC):
    """Its objective's `encode` makes each into tokens and labels."""

    sequences: int  # how many there are; an update takes `train.batch_size` of them
    tokens: int
    seq_len: int
    examples: bool = True  # each stands alone, so several may share a row
    masked: bool = True  # whether some tokens are left out of the language loss
    shortened: int = 0  # those that lose context to fit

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
        places = (divmod(first + row, self.sequences) for row in range(batch_size))
        return [shuffled(place, self.sequences, seed, epoch) for epoch, place in places]

    def spread(self, most: int) -> list[int]:
        """The indices to validate on."""
        return spread(self.sequences, most)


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
