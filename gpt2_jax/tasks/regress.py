"""A number for a text. The head learns it in units of the targets' standard deviation."""

import dataclasses
from typing import Any

import jax
import numpy as np

from gpt2_jax.data.labelled.splits import Labelled
from gpt2_jax.tasks.heads import TRUTH, TextHead
from gpt2_jax.tasks.metrics import Prediction
from gpt2_jax.tasks.objective import Label, Labels


@dataclasses.dataclass(frozen=True)
class Regress(TextHead):
    @property
    def truth(self) -> Label:
        return Label(np.float32)

    def target(self, split: Labelled, label: Any) -> tuple[float, float]:
        return (label - split.task.mean) / split.task.scale, 1.0

    def head_losses(self, outputs: jax.Array, labels: Labels) -> jax.Array:
        return (outputs[..., 0] - labels[TRUTH]) ** 2

    def result(self, split: Labelled, outputs: np.ndarray) -> Prediction:
        return Prediction(float(outputs[0]) * split.task.scale + split.task.mean)
