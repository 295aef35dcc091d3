"""Holds the training or the held-out preference pairs as tokens."""

import copy
import hashlib
import itertools

import numpy as np

from gpt2_jax.data import dialogue
from gpt2_jax.data.base import Examples
from gpt2_jax.data.parts import LEARNED
from gpt2_jax.data.split import document_starts
from gpt2_jax.tokenizer import Tokenizer

Side = tuple[np.ndarray, np.ndarray]  # its ids, and whether predicting each counts


def edges_of(flags: np.ndarray) -> np.ndarray:
    """Returns [pairs, 3] offsets: each pair's chosen start, rejected start and end."""
    starts = np.append(document_starts(flags), len(flags))
    return np.stack([starts[:-1:2], starts[1::2], starts[2::2]], axis=1)


def prompt_size(flags: np.ndarray, edges: np.ndarray) -> int:
    """Returns the number of prompt tokens in the pair with these three edges."""
    return int(np.argmax(flags[edges[0] : edges[1]] & LEARNED))


class Pairs(Examples):
    """Holds tokenized preference pairs, truncated to fit `seq_len`.

    A pair that is too long loses the same part of the prompt on both sides, as a dialogue does, and
    then the ends of its answers.
    """

    # float32 [pairs, 2]: the starting model's summed loss on each side. NaN where it is not known.
    reference: np.ndarray

    def __init__(self, ids: np.ndarray, flags: np.ndarray, edges: np.ndarray, seq_len: int):
        self._ids, self._flags, self._edges, self.seq_len = ids, flags, edges, seq_len
        sizes, limit = np.diff(edges), seq_len + 1
        self.sequences, self.tokens = len(edges), int(sizes.sum())
        self.reference = np.full((len(edges), 2), np.nan, np.float32)
        self._dropped = np.zeros((len(edges), 2), np.int64)  # the range cut from each prompt
        long = np.flatnonzero(sizes.max(1) > limit)
        for index in long:
            own = np.full(sizes[index].max(), LEARNED, np.uint8)
            prompt = prompt_size(flags, edges[index])
            own[:prompt] = flags[edges[index, 0] :][:prompt]
            self._dropped[index] = dialogue.kept(own, limit)
        self.shortened = len(long)
        self._sizes = np.minimum(sizes - np.diff(self._dropped), limit) - 1

    def with_seq_len(self, seq_len: int) -> "Pairs":
        other = Pairs(self._ids, self._flags, self._edges, seq_len)
        other.weights, other.starts = self.weights, self.starts
        return other

    def with_reference(self, reference: np.ndarray) -> "Pairs":
        scored = copy.copy(self)
        scored.reference = reference
        return scored

    def lengths(self) -> np.ndarray:
        return self._sizes.max(1)

    def sizes(self) -> np.ndarray:
        return self._sizes.sum(1)

    def sides(self, index: int) -> list[Side]:
        """Returns the ids and loss mask of a pair's chosen side and of its rejected side."""
        (head, rest), found = self._dropped[index], []
        for start, stop in itertools.pairwise(self._edges[index]):
            at = np.r_[start : start + head, start + rest : stop][: self.seq_len + 1]
            found.append((self._ids[at], (self._flags[at] & LEARNED).astype(bool)))
        return found

    def digest(self, indices: list[int]) -> bytes:
        whole = hashlib.sha256()
        for ids, learned in itertools.chain.from_iterable(map(self.sides, indices)):
            whole.update(np.r_[len(ids), ids, learned].astype("<u4").tobytes())
        return whole.digest()

    def shown(self, index: int, tokenizer: Tokenizer) -> str:
        lines = []
        for name, (ids, learned) in zip(("Chosen", "Rejected"), self.sides(index), strict=True):
            runs = np.split(np.arange(len(ids)), np.flatnonzero(np.diff(learned)) + 1)
            texts = ((learned[at[0]], tokenizer.decode(ids[at].tolist())) for at in runs)
            lines.append(f"{name}: " + "".join(x if own else f"[[{x}]]" for own, x in texts))
        return "\n".join(lines)

    def prompt_and_answer(self, index: int) -> tuple[list[int], list[int]]:
        """Returns the prompt's ids, and the chosen answer's ids without the last."""
        ids, learned = self.sides(index)[0]
        return ids[: np.argmax(learned)].tolist(), ids[learned][:-1].tolist()

    def streams(self) -> list[np.ndarray]:
        """Returns a list of one array that holds the tokens of all the pairs."""
        return [np.concatenate([self._ids[start:stop] for start, _, stop in self._edges.tolist()])]
