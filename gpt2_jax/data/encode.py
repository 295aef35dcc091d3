"""Turns a stream of parts into a stream of tokens, on all cores and in bounded memory."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gpt2_jax.data.parts import LEARNED, Part, Then
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import Tokenizer

CHUNK = 1 << 14  # characters that one core encodes at a time
MAX_UNBROKEN = 1 << 20

_BATCH = 1 << 19
_CONTEXT = 96
_TRIES = 8  # candidate cuts to try in each CHUNK characters
# Where a word ends: before white space, or before punctuation other than an apostrophe.
_WORD_END = re.compile(r"(?<=\S)\s|(?<=[^\W_])[^\w\s']")


class Encoded(NamedTuple):
    ids: np.ndarray
    flags: np.ndarray | None


# A part, and how many of its first tokens only repeat the end of the part before it.
_Chunk = tuple[Part, int]


def encode(
    sources: Iterable[tuple[str, Iterable[Part]]], tokenizer: Tokenizer
) -> Iterator[Encoded]:
    """Yields blocks of tokens, in order, from each file's name and parts."""
    chunks = (chunk for name, parts in sources for chunk in _chunks(name, parts, tokenizer))
    # The tokenizers release the GIL, so reading, encoding and writing overlap.
    with ThreadPoolExecutor(2) as pool:
        running: collections.deque[Future[Encoded]] = collections.deque()
        for batch in _batches(chunks):
            running.append(pool.submit(_encode_batch, batch, tokenizer))
            if len(running) > 2:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def at_once(parts: Iterable[Part], tokenizer: Tokenizer) -> Encoded:
    """Returns the tokens of one prompt or example, as `encode` gives them."""
    return _encode_batch([(part, 0) for part in parts], tokenizer)


def _chunks(name: str, parts: Iterable[Part], tokenizer: Tokenizer) -> Iterator[_Chunk]:
    """Cuts long texts into chunks, at places that no token spans.

    Each later chunk is encoded with the text just before it, whose tokens are then dropped. So a
    tokenizer that treats the start of a text specially still gives the tokens of the whole.
    """
    text, skip, searched = "", 0, CHUNK
    for part in parts:
        if not isinstance(part.content, str) or (
            not text and part.then is not Then.MORE and len(part.content) <= CHUNK
        ):
            yield part, 0
            continue
        text, start, flags = text + part.content, 0, part.flags
        while len(text) > searched + CHUNK + _CONTEXT:
            cut, repeated = _find_cut(text, searched, tokenizer)
            if repeated:
                yield Part(text[start:cut], Then.NEXT, flags), skip
                flags = None if flags is None else flags & LEARNED
                start, skip = max(cut - _CONTEXT, 0), repeated
            elif searched - start > MAX_UNBROKEN:
                raise UserError(
                    f"{name} has more than {MAX_UNBROKEN:,} characters without the end of a word, "
                    f"which is the limit. Break up the text at {text[cut : cut + 20]!r}."
                )
            searched = cut + CHUNK
        text, searched = text[start:], searched - start
        if part.then is not Then.MORE:
            yield Part(text, part.then, flags), skip
            text, skip, searched = "", 0, CHUNK


def _find_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int]:
    """Returns a safe cut soon after `start` and its context's token count, or (`start`, 0)."""
    for match in itertools.islice(_WORD_END.finditer(text, start, start + CHUNK), _TRIES):
        cut = match.start()
        context = text[max(cut - _CONTEXT, 0) : cut]
        before = tokenizer.encode(context)
        across = tokenizer.encode(context + text[cut : cut + _CONTEXT])
        if before and across[: len(before)] == before:
            return cut, len(before)
    return start, 0


def _batches(chunks: Iterable[_Chunk]) -> Iterator[list[_Chunk]]:
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk[0].content) + 16  # a part costs memory however short it is
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode_batch(batch: list[_Chunk], tokenizer: Tokenizer) -> Encoded:
    texts = [part.content for part, _ in batch if isinstance(part.content, str)]
    encoded = iter(tokenizer.encode_batch(texts))
    ids: list[int] = []
    flags = bytearray()
    for part, skip in batch:
        before = len(ids)
        ids += next(encoded)[skip:] if isinstance(part.content, str) else part.content.tolist()
        if part.then is Then.END:
            ids.append(tokenizer.eot_id)
        if part.flags is not None:
            if len(ids) == before:  # a prompt that the tokenizer normalizes away
                ids.append(tokenizer.eot_id)
            flags += bytes([part.flags]) + bytes([part.flags & LEARNED]) * (len(ids) - before - 1)
    return Encoded(np.array(ids, np.uint32), np.frombuffer(flags, np.uint8) if flags else None)
