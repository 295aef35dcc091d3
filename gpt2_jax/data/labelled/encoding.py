"""Turns items into tokens, for training, validation and prediction alike."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from gpt2_jax.data.examples import Example
from gpt2_jax.data.labelled import words
from gpt2_jax.data.labelled.items import Item
from gpt2_jax.tokenizer import Tokenizer

_TOGETHER = 4096  # texts that are encoded at once


def encoded(tokenizer: Tokenizer, texts: Iterator[str]) -> Iterator[np.ndarray]:
    while some := list(itertools.islice(texts, _TOGETHER)):
        yield from (np.array(ids, np.int32) for ids in tokenizer.encode_batch(some))


def of_texts(items: Sequence[Item], tokenizer: Tokenizer, padding: int) -> Iterator[Example]:
    """Yields each item's tokens, without trailing `padding` but with at least one token.

    As in transformers, a head reads the last token that is not `padding`, or else the first.
    """
    for item, ids in zip(items, encoded(tokenizer, (x.text for x in items)), strict=True):
        ids = ids[: np.flatnonzero(ids != padding).max(initial=0) + 1]
        yield Example(ids if len(ids) else np.array([tokenizer.start_id], np.int32), item.label)


def of_words(items: Sequence[Item], tokenizer: Tokenizer) -> Iterator[Example]:
    """Yields each item's tokens, with the offsets of each token's word in the user's text."""
    known: dict[str, list[int]] = {}
    for first in range(0, len(items), _TOGETHER):
        some = items[first : first + _TOGETHER]
        texts = [words.pieces(item.text) for item in some]
        new = list({piece for pieces in texts for piece in pieces if piece not in known})
        known.update(zip(new, tokenizer.encode_batch(new), strict=True))
        for item, pieces in zip(some, texts, strict=True):
            ids = np.array([i for piece in pieces for i in known[piece]], np.int32)
            offsets = np.repeat(offsets_of(item, pieces), [len(known[x]) for x in pieces], axis=0)
            if not len(ids):
                ids, offsets = np.array([tokenizer.start_id], np.int32), np.zeros((1, 2), np.int32)
            yield Example(ids, item.label, offsets)


def offsets_of(item: Item, pieces: list[str]) -> np.ndarray:
    """Returns [pieces, 2] character ranges, which are empty for spaces and template words."""
    ends = np.cumsum([len(piece) for piece in pieces], dtype=np.int32)
    starts = ends - np.array([len(piece.lstrip()) for piece in pieces], np.int32)
    return (np.stack([starts, ends], axis=1) - (item.own.start or 0)).clip(0, len(item.own_text))
