"""Measures how much of a sample stands word for word in a corpus."""

from collections.abc import Sequence

import numpy as np

RUN = 8  # tokens in a row that count as copied; shorter runs are common by chance
_BLOCK = 2**20
_FACTORS = np.random.default_rng(0).integers(2**63, size=RUN, dtype=np.uint64) * 2 + 1


def copied_shares(samples: Sequence[Sequence[int]], corpus: np.ndarray) -> list[float]:
    """Returns for each sample the share of its tokens that lie in a run which the corpus has too.

    Each run of the corpus and of the samples is looked up once, however often it repeats.
    """
    arrays = [np.asarray(sample, np.int64) for sample in samples]
    runs = [_hashes(ids, np.arange(len(ids) - RUN + 1)) for ids in arrays]
    if not any(map(len, runs)):
        return [0.0] * len(runs)
    wanted, tokens = np.unique(np.concatenate(runs)), np.unique(np.concatenate(arrays))
    found = np.zeros(len(wanted), bool)
    for start in range(0, len(corpus), _BLOCK):
        block = np.asarray(corpus[start : start + _BLOCK + RUN - 1])
        # Few places have RUN of the samples' tokens in a row, and only those are hashed.
        known = np.isin(block, tokens, kind="table")
        for width in (1, 2, 4):
            known = known[:-width] & known[width:]
        hashes = _hashes(block, np.flatnonzero(known))
        places = np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)
        found[places[wanted[places] == hashes]] = True
    copied = (found[np.searchsorted(wanted, own)] for own in runs)
    return [float((np.convolve(x, np.ones(RUN)) > 0).mean()) if len(x) else 0.0 for x in copied]


def _hashes(ids: np.ndarray, starts: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(starts), np.uint64)
    for offset, factor in enumerate(_FACTORS):
        hashes += ids[starts + offset].astype(np.uint64) * factor
    return hashes


def describe(share: float) -> str:
    return f"{share:.0%} copied from the corpus, in runs of {RUN} tokens or more"
