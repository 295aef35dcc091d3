"""Turns labelled items into examples of tokens that fit `data.seq_len`."""

import abc
import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from gpt2_jax.data import dialogue
from gpt2_jax.data.base import Examples, checked_weights, spread
from gpt2_jax.data.examples import Example
from gpt2_jax.data.labelled import encoding, words
from gpt2_jax.data.labelled.items import Item, key
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import Tokenizer
from gpt2_jax.weights.task import TaskRecord

MOST_CANDIDATES = 5  # per training example, since they share a microbatch
MOST_SHARING = 512  # candidate tokens after one shared context; attention is quadratic in them
_OVERLAP = 0.25  # the least share of a window that overlaps the next


class Labelled(Examples):
    """Holds labelled items as examples. An item that does not fit in one becomes several."""

    _first: np.ndarray  # [items + 1]: the index of each item's first example

    def __init__(self, items: Sequence[Item], task: TaskRecord, tokenizer: Tokenizer) -> None:
        self.items, self.task, self.tokenizer = items, task, tokenizer
        self._first_items = [0, len(items)]  # of each source
        self.outputs = {key(label): i for i, label in enumerate(task.labels)}

    def with_seq_len(self, seq_len: int) -> Self:
        other = copy.copy(self)
        other.seq_len = seq_len
        other._first = np.cumsum([0, *other._cut()])
        other.starts = other._first[self._first_items].tolist()
        other.sequences, other.tokens = int(other._first[-1]), int(other.sizes().sum())
        return other

    def weighted(self, weights: Sequence[float], counts: Sequence[int]) -> Self:
        """Returns a copy with a weight for each source. `counts` are the sources' item counts."""
        other = copy.copy(self)
        other.weights, other._first_items = checked_weights(weights, counts)
        return other.with_seq_len(self.seq_len)

    @abc.abstractmethod
    def _cut(self) -> Iterable[int]:
        """Makes the examples for `seq_len`. Returns how many each item has."""

    def item_of(self, index: int) -> int:
        return int(np.searchsorted(self._first, index, "right")) - 1

    def examples_of(self, item: int) -> range:
        return range(self._first[item], self._first[item + 1])

    def spread(self, most: int) -> list[int]:
        """Returns the indices of all examples of at most `most` evenly spaced items."""
        return [i for item in spread(len(self.items), most) for i in self.examples_of(item)]

    def digest(self, indices: list[int]) -> bytes:
        own = (self.items[self.item_of(index)] for index in indices)
        return repr([self.seq_len, *((x.text, x.label, x.candidates) for x in own)]).encode()


class Window(NamedTuple):
    item: int
    start: int  # in the item's tokens
    stop: int
    own: range  # the tokens that are tagged here and not in a neighbour


class Texts(Labelled):
    """Holds labelled texts, and reads a long one through overlapping windows."""

    masked = False

    def __init__(self, items: Sequence[Item], task: TaskRecord, tokenizer: Tokenizer) -> None:
        super().__init__(items, task, tokenizer)
        self.prefix = np.array(tokenizer.prefix, np.int32)
        self.encoded = list(self._encode())

    def _encode(self) -> Iterable[Example]:
        return encoding.of_texts(self.items, self.tokenizer, self.task.padding)

    def _cut(self) -> Iterable[int]:
        size = self.seq_len - len(self.prefix)
        if size < 1:
            raise UserError(f"data.seq_len={self.seq_len} leaves no room for a text. Raise it.")
        each = [list(_windows(i, len(x.ids), size)) for i, x in enumerate(self.encoded)]
        self.windows = list(itertools.chain.from_iterable(each))
        self.windowed = sum(len(own) > 1 for own in each)
        return map(len, each)

    def sequence(self, index: int) -> np.ndarray:
        item, start, stop, _ = self.windows[index]
        return np.concatenate([self.prefix, self.encoded[item].ids[start:stop]])

    def lengths(self) -> np.ndarray:
        return np.array([stop - start for _, start, stop, _ in self.windows]) + len(self.prefix)

    def shown(self, index: int, tokenizer: Tokenizer) -> str:
        item = self.items[self.windows[index].item]
        return f"{tokenizer.decode(self.sequence(index))}\n=> {spelled(item, item.label)}"


class Words(Texts):
    """Holds texts for tagging, in which each token is mapped to its word."""

    def __init__(self, items: Sequence[Item], task: TaskRecord, tokenizer: Tokenizer) -> None:
        super().__init__(items, task, tokenizer)
        if task.lookahead and not len(self.prefix):
            # GPT-2 uses its first position as a sink for attention, and says little there.
            self.prefix = np.array([tokenizer.start_id], np.int32)

    def _encode(self) -> Iterable[Example]:
        return encoding.of_words(self.items, self.tokenizer)

    def words(self, item: int) -> tuple[list[words.Extent], np.ndarray]:
        """Returns an item's words, and the word of each token, which is -1 for a blank one."""
        offsets = self.encoded[item].offsets
        assert offsets is not None
        is_word, word_of = offsets[:, 0] < offsets[:, 1], np.full(len(offsets), -1)
        _, first, word_of[is_word] = np.unique(offsets[is_word, 0], True, True)
        return [(start, end) for start, end in offsets[is_word][first].tolist()], word_of

    def tags(self, item: int) -> np.ndarray:
        """Returns each token's target, which is the index of its word's tag, or -1 for none."""
        if item not in (known := vars(self).setdefault("_tags", {})):
            extents, word_of = self.words(item)
            names = words.to_tags(extents, self.items[item].label or ())
            by_word = [self.outputs.get(name, -1) for name in names]
            known[item] = np.array([*by_word, -1], np.int32)[word_of]
        return known[item]


class Choices(Labelled):
    """Holds multiple-choice examples: a context with candidates, the correct one first.

    If `shared`, an example's candidates follow one copy of the context, in one sequence.
    """

    def __init__(
        self, items: Sequence[Item], task: TaskRecord, tokenizer: Tokenizer, training: bool = False
    ) -> None:
        """Encodes the items. With `training`, each keeps only the candidates of one example."""
        super().__init__(items, task, tokenizer)
        self._order = [
            _right_first(item)[: MOST_CANDIDATES if training else None] for item in items
        ]
        self.width = min(MOST_CANDIDATES, max(map(len, self._order)))  # candidates in an example
        replies = encoding.encoded(
            tokenizer,
            (
                " " * (bool(item.text) or bool(item.turns)) + item.candidates[i].strip()
                for item, order in zip(items, self._order, strict=True)
                for i in order
            ),
        )
        self._replies = [list(itertools.islice(replies, len(order))) for order in self._order]
        self._contexts = [self._context(item, 2**31) for item in items]
        self.shared = False

    def _context(self, item: Item, room: int) -> np.ndarray:
        """Returns at most `room` tokens, dropping a dialogue's oldest turns or a text's start."""
        tokenizer, prefix = self.tokenizer, self.tokenizer.prefix
        if item.turns:
            ids = dialogue.prompt(dialogue.DEFAULT_TEMPLATE, tokenizer, item.turns, room)
        else:
            ids = tokenizer.encode(item.text.rstrip())
            ids = tokenizer.prompt(ids[max(0, len(ids) + len(prefix) - room) :])
        return np.array(ids[-room:], np.int32)

    def with_width(self, width: int, shared: bool = False) -> Self:
        other = copy.copy(self)
        other.width, other.shared = width, shared
        return other

    def most_sharing(self) -> int:
        """Returns how many of any item's candidates are sure to fit in MOST_SHARING tokens."""
        most = MOST_SHARING
        for replies in self._replies:
            sums = np.cumsum(sorted((len(reply) + 1 for reply in replies), reverse=True))
            if sums[-1] > MOST_SHARING:
                most = min(most, int(np.count_nonzero(sums <= MOST_SHARING)))
        return most

    def gains_by_sharing(self) -> bool:
        """Returns whether the candidates can share one copy of the context, and gain by it.

        Sharing rules out the fused kernels, which a short context would not make up for.
        """
        replies = sum(sum(map(len, own)) / len(own) for own in self._replies)
        return sum(map(len, self._contexts)) >= replies and self.most_sharing() >= self.width

    def _cut(self) -> Iterable[int]:
        if self.seq_len < 4:
            raise UserError(f"data.seq_len={self.seq_len} leaves no room for a choice. Raise it.")
        self._kept, self.shortened = list(self._contexts), 0
        for i, (context, replies) in enumerate(zip(self._contexts, self._replies, strict=True)):
            if len(context) > (room := self.seq_len - 1 - max(map(len, replies))):
                self._kept[i] = self._context(self.items[i], max(room, self.seq_len // 4))
                self.shortened += 1
        return (math.ceil(len(order) / self.width) for order in self._order)

    def _part(self, index: int) -> tuple[int, slice]:
        item = self.item_of(index)
        first = (index - int(self._first[item])) * self.width
        return item, slice(first, first + self.width)

    def candidates(self, index: int) -> list[int]:
        """Returns an example's candidates, as indices into its item's candidates."""
        item, part = self._part(index)
        return self._order[item][part]

    def sequences_of(self, index: int) -> tuple[list[np.ndarray], int]:
        """Returns an example's ids for each candidate, and the length of their context."""
        item, part = self._part(index)
        context, end = self._kept[item], [self.tokenizer.eot_id]
        room = self.seq_len - len(context) - 1
        replies = self._replies[item][part]
        return [np.concatenate([context, reply[:room], end]) for reply in replies], len(context)

    def _all_lengths(self) -> Iterator[list[int]]:
        for context, replies in zip(self._kept, self._replies, strict=True):
            lengths = [min(len(context) + len(reply) + 1, self.seq_len) for reply in replies]
            for first in range(0, len(lengths), self.width):
                own = lengths[first : first + self.width]
                yield [sum(own) - (len(own) - 1) * len(context)] if self.shared else own

    def lengths(self) -> np.ndarray:
        return np.array(list(map(max, self._all_lengths())))

    def sizes(self) -> np.ndarray:
        return np.array(list(map(sum, self._all_lengths())))

    def shown(self, index: int, tokenizer: Tokenizer) -> str:
        (sequences, given), right = self.sequences_of(index), self.items[self.item_of(index)].label
        marks = ("=>" if candidate == right else "  " for candidate in self.candidates(index))
        replies = (tokenizer.decode(ids[given:-1]) for ids in sequences)
        return "\n".join(
            [tokenizer.decode(sequences[0][:given]), *map(str.__add__, marks, replies)]
        )


def cut_notice(*splits: Labelled) -> str:
    """Returns a notice about the items that do not fit in one sequence, or "" if all do."""
    limit = f"longer than {splits[0].seq_len:,} tokens"
    if count := sum(split.windowed for split in splits if isinstance(split, Texts)):
        return (
            f"{count:,} text(s) are {limit}. Each is read whole, in overlapping windows whose "
            "results are combined."
        )
    if count := sum(split.shortened for split in splits):
        return (
            f"{count:,} row(s) are {limit} with a candidate. They lose their oldest turns or the "
            "start of their context, and at need part of a very long candidate."
        )
    return ""


def spelled(item: Item, label: object) -> str:
    """Returns a label or a prediction of `item` as readable text."""
    if item.candidates and isinstance(label, int):
        return item.candidates[label]
    if isinstance(label, np.ndarray):  # a score for each candidate
        return " against ".join(f"{score:.3g}" for score in label)
    if not isinstance(label, list | tuple):
        return f"{label:.4g}" if isinstance(label, float) else str(label)
    each = (f"{item.own_text[x[0] : x[1]]} ({x[2]})" if isinstance(x, tuple) else x for x in label)
    return ", ".join(map(str, each)) or "(none)"


def _right_first(item: Item) -> list[int]:
    return sorted(range(len(item.candidates)), key=lambda i: i != item.label)


def _windows(item: int, length: int, size: int) -> Iterator[Window]:
    """Yields full, evenly spaced windows. A token is tagged in the one where it is most central."""
    beyond = max(0, length - size)
    steps = math.ceil(beyond / max(1, int(size * (1 - _OVERLAP))))
    starts = [beyond * i // max(steps, 1) for i in range(steps + 1)]
    edges = [0, *((a + size + b) // 2 for a, b in itertools.pairwise(starts)), length]
    for start, (first, last) in zip(starts, itertools.pairwise(edges), strict=True):
        yield Window(item, start, min(start + size, length), range(first, last))
