"""Chooses the held-out part of a corpus. Resumed runs depend on these exact choices."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from gpt2_jax.data import cache
from gpt2_jax.data.cache import Cached
from gpt2_jax.data.encode import Encoded
from gpt2_jax.data.parts import LEARNED
from gpt2_jax.data.split import document_ends, document_starts
from gpt2_jax.tokenizer import Tokenizer

MIN_HELD_OUT = 32  # tokens
# Prompts count as conditions (see `by_prompt`) once they average this many examples each: 2 for
# up to 20 prompts, rising to 20 for 200 or more.
_CONDITION_ROWS = (2, 20)
_BLOCK = 1 << 20


def end_start(cached: Cached, fraction: float, eot_id: int) -> int:
    """Returns the index at which the held-out tail begins, or the corpus's length for none."""
    size = len(cached.ids)
    wanted = int(size * fraction)
    cut = size - wanted
    if cached.flags is not None:
        starts = document_starts(cached.flags)[1:]
    else:
        # Text is cut between documents if some end near enough, and otherwise inside one.
        reach = min(wanted // 5, cut // 2, 1 << 20)
        starts = np.flatnonzero(cached.ids[cut - reach : cut + reach] == eot_id) + cut - reach + 1
        starts = starts if starts.size else np.array([cut])
    if wanted < MIN_HELD_OUT or cut < MIN_HELD_OUT or not starts.size:
        return size
    return int(starts[np.argmin(np.abs(starts - cut))])


def group_keys(contents: Iterable[bytes], seed: int = 0) -> np.ndarray:
    """Returns a uint64 hash of each item, to group equal items and shuffle them by `seed`."""
    salt = seed.to_bytes(8, "little")
    digests = (hashlib.blake2b(one, digest_size=8, salt=salt).digest() for one in contents)
    return np.fromiter((int.from_bytes(digest, "little") for digest in digests), np.uint64)


def draw(
    keys: np.ndarray, sizes: np.ndarray, wanted: float, largest: float = 0
) -> np.ndarray | None:
    """Returns a bool [items] mask of whole groups that total about `wanted`, or None.

    Items with the same key form a group. A group much larger than `wanted` is drawn only if the
    others do not suffice, and only up to the size `largest`. None means that no groups fit.
    """
    group = np.searchsorted(np.unique(keys), keys)
    weights = np.bincount(group, sizes)
    for limit in (1.5 * wanted, largest):
        fitting = np.flatnonzero(weights <= limit)
        sums = np.cumsum(weights[fitting])
        enough = np.flatnonzero((sums >= wanted / 2) & (sums < weights.sum()))
        if enough.size:
            held = np.zeros(len(weights), bool)
            held[fitting[: enough[np.argmin(np.abs(sums[enough] - wanted))] + 1]] = True
            return held[group]
    return None


def by_prompt(
    prompts: np.ndarray,
    contents: Callable[[], np.ndarray],
    sizes: np.ndarray,
    wanted: float,
    way: str,
) -> np.ndarray | None:
    """Returns a bool [examples] mask as `draw` does, from keys of the prompts and contents.

    All examples of one prompt stay on one side. But a few prompts shared by many examples, such as
    authors' names, are treated as conditions: training then keeps some examples of each, unless
    `way`, which is `data.holdout`, asks for whole prompts.
    """
    if way == "prompts":
        return draw(prompts, sizes, wanted, sizes.sum() / 3)
    _, first = np.unique(prompts, return_index=True)
    are_conditions = len(prompts) >= len(first) * np.clip(len(first) / 10, *_CONDITION_ROWS)
    # A prompt whose examples are many times what is wanted is never drawn, but one long example is.
    largest = min(sizes.max(), sizes.sum() / 3)
    if not are_conditions and (held := draw(prompts, sizes, wanted, largest)) is not None:
        return held
    keys = contents()
    free = ~np.isin(keys, keys[first])  # the first example of each prompt is always learned
    if not free.any() or (some := draw(keys[free], sizes[free], wanted, sizes.sum() / 3)) is None:
        return None
    held = np.zeros(len(keys), bool)
    held[free] = some
    return held


def at_random(
    cached: Cached, fraction: float, tokenizer: Tokenizer, root: Path, way: str
) -> tuple[Cached, int] | None:
    """Returns the corpus with random held-out documents moved to its end, and where they begin.

    Returns None if its documents are too few or too uneven to draw from.
    """
    name = f"{way} 2 {cached.folder.name} {cached.digest} {fraction!r}"
    folder = root / hashlib.sha256(name.encode()).hexdigest()[:32]
    if not (moved := cache.read(folder)):
        edges = _edges(cached, tokenizer.eot_id)
        if (held := _drawn(cached, edges, fraction, tokenizer, way)) is None:
            return None
        facts = {"cut": int(np.diff(edges)[~held].sum())}
        moved = cache.obtain(folder, lambda: _reordered(cached, edges, held), tokenizer, facts)
    return moved, moved.facts["cut"]


def _edges(cached: Cached, eot_id: int) -> np.ndarray:
    """Returns [documents + 1] offsets: the start of each document, and the end of the last."""
    ids = cached.ids
    if cached.flags is not None:
        return np.append(document_starts(cached.flags), len(ids))
    blocks = range(0, len(ids), _BLOCK)
    ends = [document_ends(ids[i : i + _BLOCK], eot_id, ids[i - 1] == eot_id) + i for i in blocks]
    return np.unique(np.concatenate([[0], *ends, [len(ids)]]))


def _drawn(
    cached: Cached, edges: np.ndarray, fraction: float, tokenizer: Tokenizer, way: str
) -> np.ndarray | None:
    """Returns a bool [documents] mask of the held-out documents, or None if none can be drawn."""
    size, sizes = len(cached.ids), np.diff(edges)
    wanted = max(size * fraction, MIN_HELD_OUT)
    if size < 4 * MIN_HELD_OUT:
        return None

    def contents() -> np.ndarray:
        return group_keys(cached.ids[a:b].tobytes() for a, b in _ranges(edges))

    if cached.flags is None:  # running text can be cut anywhere instead
        return draw(contents(), sizes, wanted)
    prompts = group_keys(_prompts(cached, edges, tokenizer))
    held = by_prompt(prompts, contents, sizes, wanted, way)
    return draw(contents(), sizes, wanted, size / 3) if held is None and way == "prompts" else held


def _ranges(edges: np.ndarray) -> Iterator[tuple[int, int]]:
    for i in range(0, len(edges) - 1, 1 << 14):
        some = edges[i : i + (1 << 14) + 1].tolist()
        yield from zip(some, some[1:], strict=False)


def _prompts(cached: Cached, edges: np.ndarray, tokenizer: Tokenizer) -> Iterator[bytes]:
    """Yields each example's tokens before its first learned one, or all if it has no prompt."""
    assert cached.flags is not None
    bare = np.array(tokenizer.prefix or [tokenizer.start_id], cached.ids.dtype).tobytes()
    learned = bytes(value & LEARNED for value in range(256))
    for start, stop in _ranges(edges):
        first = cached.flags[start:stop].tobytes().translate(learned).find(LEARNED)
        prompt = cached.ids[start : start + first].tobytes() if first > 0 else bare
        yield cached.ids[start:stop].tobytes() if prompt == bare else prompt


def _reordered(cached: Cached, edges: np.ndarray, held: np.ndarray) -> Iterator[Encoded]:
    for side in (False, True):
        for start in range(0, len(cached.ids), _BLOCK):
            stop = min(start + _BLOCK, len(cached.ids))
            first, last = np.searchsorted(edges, [start, stop - 1], "right") - 1
            sizes = np.diff(edges[first : last + 2].clip(start, stop))
            taken = np.repeat(held[first : last + 1] == side, sizes)
            flags = None if cached.flags is None else cached.flags[start:stop][taken]
            yield Encoded(cached.ids[start:stop][taken], flags)
