"""The right one of some candidates. Each is scored after the context, at its end-of-text id."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.data.labelled.splits import Choices, Labelled
from gpt2_jax.tasks import shared_context
from gpt2_jax.tasks.heads import TRUTH, Head, Predicted, softmax
from gpt2_jax.tasks.metrics import Prediction
from gpt2_jax.tasks.objective import BRANCH, EXAMPLE, Example, Label, Labels


@dataclasses.dataclass(frozen=True)
class Choose(Head):
    """TRUTH marks each candidate's end, and the right one's has the WEIGHT."""

    shared: bool = False  # whether an example is one sequence, which forks after the context

    @property
    def labels(self) -> Mapping[str, Label]:
        return {**super().labels, **({BRANCH: Label(np.int32)} if self.shared else {})}

    def encode(self, split: Labelled, index: int, training: bool) -> Example:
        assert isinstance(split, Choices)
        (sequences, given), label = (
            split.sequences_of(index),
            split.items[split.item_of(index)].label,
        )
        rights = [candidate == label for candidate in split.candidates(index)]
        apart = tuple(
            self.at_end(ids, 1, right, learned_from=given if right else len(ids))
            for ids, right in zip(sequences, rights, strict=True)
        )
        return (shared_context.joined(apart, given),) if self.shared else apart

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
        scores = np.full(len(split.items[item].candidates), -np.inf)
        for index, example in zip(split.examples_of(item), predicted, strict=True):
            ends = [np.flatnonzero(x.labels[TRUTH]) for x in self.encode(split, index, False)]
            own = [outputs[at, 0] for outputs, at in zip(example, ends, strict=True)]
            scores[split.candidates(index)] = np.concatenate(own)
        return Prediction(int(scores.argmax()), softmax(scores))
