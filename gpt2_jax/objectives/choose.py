"""The right one of some candidates. Each is scored after the context, at its end-of-text id."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.data.labelled.splits import Choices, Labelled
from gpt2_jax.objectives.base import EXAMPLE, Example, Labels
from gpt2_jax.objectives.head import TRUTH, Head, Predicted, softmax
from gpt2_jax.objectives.metrics import Prediction


@dataclasses.dataclass(frozen=True)
class Choose(Head):
    """TRUTH marks each candidate's end, and the right one's has the WEIGHT."""

    def encode(self, split: Labelled, index: int, training: bool) -> Example:
        assert isinstance(split, Choices)
        (sequences, given), label = (
            split.sequences_of(index),
            split.items[split.item_of(index)].label,
        )
        rights = [candidate == label for candidate in split.candidates(index)]
        return tuple(
            self.at_end(ids, 1, right, learned_from=given if right else len(ids))
            for ids, right in zip(sequences, rights, strict=True)
        )

    def head_losses(self, outputs: jax.Array, labels: Labels) -> jax.Array:
        ends = labels[TRUTH] > 0
        scores, group = jnp.where(ends, outputs[..., 0], 0), jnp.where(ends, labels[EXAMPLE], 0)
        top = jax.ops.segment_max(
            jax.lax.stop_gradient(scores).ravel(), group.ravel(), group.size + 1
        )
        shifted = scores - top[group]
        sums = jax.ops.segment_sum(jnp.exp(shifted).ravel(), group.ravel(), group.size + 1)
        return jnp.log(sums[group]) - shifted

    def decode(self, split: Labelled, item: int, predicted: Predicted) -> Prediction:
        assert isinstance(split, Choices)
        order = [one for index in split.examples_of(item) for one in split.candidates(index)]
        scores = np.full(len(split.items[item].candidates), -np.inf)
        scores[order] = [outputs[-1, 0] for example in predicted for outputs in example]
        return Prediction(int(scores.argmax()), softmax(scores))
