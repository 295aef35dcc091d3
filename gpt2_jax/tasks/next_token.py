"""Predicting the next token."""

import dataclasses

import numpy as np

from gpt2_jax.data.split import Split
from gpt2_jax.model.config import ComputeConfig
from gpt2_jax.model.tensors import Weights
from gpt2_jax.tasks.objective import (
    LEARNED,
    TARGETS,
    Example,
    Label,
    Labels,
    Outputs,
    Sequence,
    Terms,
)


def next_tokens(ids: np.ndarray, learned: np.ndarray) -> Sequence:
    """`learned` says of each id after the first whether predicting it counts."""
    return Sequence(ids[:-1], {TARGETS: ids[1:], LEARNED: learned})


@dataclasses.dataclass(frozen=True)
class Language:
    labels = {TARGETS: Label(np.int32), LEARNED: Label(np.float32)}
    sequences = 1

    def encode(self, split: Split, index: int, training: bool) -> Example:
        ids, learned = split.sequence(index, fill=training)
        return (next_tokens(ids, learned[1:]),)

    def counts(self, labels: Labels) -> Terms:
        return {"language": labels[LEARNED].sum()}

    def losses(
        self, setup: ComputeConfig, weights: Weights, outputs: Outputs, labels: Labels
    ) -> Terms:
        return {"language": (outputs.token_losses * labels[LEARNED]).sum()}

    def predict(
        self, setup: ComputeConfig, weights: Weights, outputs: Outputs, labels: Labels
    ) -> None:
        return None

    def metrics(
        self, predictions: list[list[np.ndarray]], split: Split, indices: list[int]
    ) -> dict[str, float]:
        return {}
