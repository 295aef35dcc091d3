"""One class for a text, or any number of them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gpt2_jax.data.labelled.items import key
from gpt2_jax.data.labelled.splits import Labelled
from gpt2_jax.tasks.heads import TRUTH, TextHead, inverse_frequencies, softmax
from gpt2_jax.tasks.metrics import Prediction
from gpt2_jax.tasks.objective import Label, Labels


@dataclasses.dataclass(frozen=True)
class Classify(TextHead):
    def target(self, split: Labelled, label: Any) -> tuple[int, float]:
        output = split.outputs[key(label)]
        return output, self.class_weights[output] if self.class_weights else 1.0

    def head_losses(self, outputs: jax.Array, labels: Labels) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, labels[TRUTH])

    def result(self, split: Labelled, outputs: np.ndarray) -> Prediction:
        return Prediction(split.task.labels[outputs.argmax()], softmax(outputs))

    @staticmethod
    def balanced(split: Labelled) -> np.ndarray:
        truths = [split.outputs[key(item.label)] for item in split.items]
        return inverse_frequencies(np.bincount(truths, minlength=len(split.outputs)))


@dataclasses.dataclass(frozen=True)
class Multilabel(TextHead):
    """`class_weights` are on the rows that have a label, against those that lack it."""

    @property
    def truth(self) -> Label:
        return Label(np.bool_, (self.outputs,))

    def target(self, split: Labelled, label: Any) -> tuple[np.ndarray, float]:
        return _marked(split, label), 1.0

    def head_losses(self, outputs: jax.Array, labels: Labels) -> jax.Array:
        present = jnp.asarray(self.class_weights or 1.0) * jax.nn.softplus(-outputs)
        return jnp.where(labels[TRUTH], present, jax.nn.softplus(outputs)).mean(-1)

    def result(self, split: Labelled, outputs: np.ndarray) -> Prediction:
        present = [split.task.labels[i] for i in np.flatnonzero(outputs > 0)]
        return Prediction(present, np.exp(-np.logaddexp(0, -outputs)))

    @staticmethod
    def balanced(split: Labelled) -> np.ndarray:
        counts = sum((_marked(split, item.label) for item in split.items), np.zeros(1))
        return np.maximum(len(split.items) - counts, 1) / np.maximum(counts, 1)


def _marked(split: Labelled, labels: Any) -> np.ndarray:
    marks = np.zeros(len(split.outputs), bool)
    marks[[split.outputs[key(label)] for label in labels]] = True
    return marks
