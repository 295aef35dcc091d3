"""Lays out sequences with a shared context as one, so that the model computes the context once.

The context (the trunk) comes first, then each continuation (a branch). A branch attends to the
trunk and to itself, at the positions that it would have alone, so its outputs are those of its own
sequence.
"""

import numpy as np

from gpt2_jax.tasks.objective import BRANCH, Sequences, TokenSequence


def joined(sequences: Sequences, trunk: int) -> TokenSequence:
    """Joins sequences that share their first `trunk` ids. The trunk has the first one's labels."""

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([arrays[0][:trunk], *(x[trunk:] for x in arrays)])

    labels = {name: join([x.labels[name] for x in sequences]) for name in sequences[0].labels}
    sizes = [trunk, *(len(x.ids) - trunk for x in sequences)]
    branches = np.repeat(np.arange(len(sizes)), sizes)
    return TokenSequence(join([x.ids for x in sequences]), labels | {BRANCH: branches})


def positions(sequence: TokenSequence) -> np.ndarray:
    """Returns the position of each token of any sequence. Each branch counts on from the trunk."""
    places = np.arange(len(sequence.ids))
    if (branches := sequence.labels.get(BRANCH)) is None:
        return places
    trunk = np.count_nonzero(branches == 0)
    return places - np.searchsorted(branches, branches) + trunk * (branches > 0)
