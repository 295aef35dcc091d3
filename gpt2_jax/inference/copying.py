"""How much of a sample stands word for word in a corpus."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

RUN = 8  # tokens in a row that count as copied; shorter runs are common by chance
_BLOCK = 2**20
_FACTORS = np.random.default_rng(0).integers(2**63, size=RUN, dtype=np.uint64) * 2 + 1


def copied_shares(samples: Sequence[Sequence[int]], corpus: np.ndarray) -> list[float]:
    """For each sample, the share of its tokens that lie in a run which the corpus has too."""
    runs = [_hashes(np.asarray(sample)) for sample in samples]
    wanted, found = np.concatenate(runs), np.zeros(0, np.uint64)
    tokens = np.unique(np.concatenate([[0], *samples]).astype(np.int64))
    for start in range(0, len(corpus), _BLOCK):
        block = np.asarray(corpus[start : start + _BLOCK + RUN - 1])
        # Few places have RUN of the samples' tokens in a row, and only those are hashed.
        known = np.isin(block, tokens, kind="table")
        for width in (1, 2, 4):
            known = known[:-width] & known[width:]
        if known.any():
            hashes = sliding_window_view(block, RUN)[known].astype(np.uint64) @ _FACTORS
            found = np.union1d(found, hashes[np.isin(hashes, wanted)])
    return [
        float((np.convolve(np.isin(own, found), np.ones(RUN)) > 0).mean()) if len(own) else 0.0
        for own in runs
    ]


def _hashes(ids: np.ndarray) -> np.ndarray:
    if len(ids) < RUN:
        return np.zeros(0, np.uint64)
    return sliding_window_view(ids, RUN).astype(np.uint64) @ _FACTORS


def describe(share: float) -> str:
    return f"{share:.0%} copied from the corpus, in runs of {RUN} tokens or more"
