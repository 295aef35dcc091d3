"""The seam between a task and everything that trains, validates or predicts."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from gpt2_jax.model.config import ComputeConfig
from gpt2_jax.model.tensors import Weights
from gpt2_jax.model.tokens import Tokens

# Every label stands at a token: [rows, length, ...], zero at padding. So any task can be packed.
Labels = dict[str, jax.Array]
Terms = dict[str, jax.Array]  # a scalar for each term of a loss

# An objective with these two labels is given the loss of each next token that is learned.
TARGETS, LEARNED = "targets", "learned"
# Every batch has this label: the token's example, counted from 1 in its pass.
EXAMPLE = "example"
# An objective with this label has sequences that fork, as `forks.joined` makes them.
BRANCH = "branch"


class Label(NamedTuple):
    dtype: type
    dims: tuple[int, ...] = ()  # at one token


class TokenSequence(NamedTuple):
    ids: np.ndarray  # [length]
    labels: dict[str, np.ndarray]  # each [length, ...]


Sequences = tuple[TokenSequence, ...]  # such as the two of a pair; they stay in one pass


class Outputs(NamedTuple):
    """What the model makes of one pass."""

    tokens: Tokens
    hidden: jax.Array  # [rows, length, width], after the last norm
    token_losses: jax.Array  # [rows, length]; meaningful only where LEARNED is set
    keys: jax.Array | None = None  # [rows, length]: of dropout, in training


class Objective(Protocol):
    """Steps are compiled for one, so it is a frozen dataclass."""

    @property
    def labels(self) -> Mapping[str, Label]: ...

    @property
    def sequences(self) -> int:
        """The most in one example."""

    def encode(self, split: Any, index: int, training: bool) -> Sequences:
        """One example of the objective's own kind of data."""

    def counts(self, labels: Labels) -> Terms:
        """Each term's denominator. It is given the labels of a whole update."""

    def losses(
        self, setup: ComputeConfig, weights: Weights, outputs: Outputs, labels: Labels
    ) -> Terms:
        """Each term's sum over one pass. The loss is the sum of the terms' means."""

    def predict(
        self, setup: ComputeConfig, weights: Weights, outputs: Outputs, labels: Labels
    ) -> jax.Array | None:
        """[rows, length, ...], or None where the loss is the only metric."""

    def metrics(
        self, predictions: list[list[np.ndarray]], split: Any, indices: list[int]
    ) -> dict[str, float]:
        """Beside the loss. `predictions` holds those of the sequences of each of `indices`."""
