"""Turns documents into separate examples, and adds the tokens that a model starts from."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpt2_jax.data.parts import DOCUMENT_START, LEARNED, Part, Then
from gpt2_jax.tokenizer import Tokenizer


class Example(NamedTuple):
    """Holds the tokens and labels of one row, for any file format and task."""

    ids: np.ndarray
    labels: object = None  # the row's own label or answer, if it has one
    offsets: np.ndarray | None = None  # [ids, 2]: the range of each token's word in the user's text


def separate(parts: Iterable[Part], eot_id: int) -> Iterator[Part]:
    """Makes each plain document a separate example, all of whose tokens count in the loss."""
    start = DOCUMENT_START
    for whole in parts:
        if whole.flags is not None:
            yield whole
            continue
        for content, then in _by_document(whole, eot_id):
            yield Part(content, then, LEARNED | start)
            start = DOCUMENT_START if then is Then.END else 0


def _by_document(part: Part, eot_id: int) -> Iterator[tuple[str | np.ndarray, Then]]:
    """Splits a part at document ends, since a part of token ids may hold many documents."""
    if isinstance(part.content, str):
        yield part.content, part.then
        return
    start = 0
    for end in np.flatnonzero(part.content == eot_id).tolist():
        yield part.content[start:end], Then.END
        start = end + 1
    if start < len(part.content) or part.then is Then.END:
        yield part.content[start:], part.then


def started(parts: Iterable[Part], tokenizer: Tokenizer) -> Iterator[Part]:
    """Puts the tokenizer's prefix before each text, or a start id if an example has no prompt."""
    prefix = np.array(tokenizer.prefix, np.uint32)
    start = prefix if prefix.size else np.array([tokenizer.start_id], np.uint32)
    at_start = True
    for part in parts:
        content, then, flags = part
        if flags is None:
            if at_start and prefix.size and isinstance(content, str):
                yield Part(prefix, Then.NEXT)
        elif flags & DOCUMENT_START and (flags & LEARNED or prefix.size and type(content) is str):
            yield Part(start, Then.NEXT, DOCUMENT_START)
            part = Part(content, then, flags & ~DOCUMENT_START)
        yield part
        at_start = then is Then.END
