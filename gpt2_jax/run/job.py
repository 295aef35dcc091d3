"""All that is settled about a run before its first update, and what depends on its task."""

import dataclasses
import functools
import hashlib
import math
import shlex

import numpy as np
from ml_collections import ConfigDict

from gpt2_jax.data import templates
from gpt2_jax.data.dataset import Dataset, Split
from gpt2_jax.inference import validation
from gpt2_jax.model.tensors import Weights
from gpt2_jax.planning.measure import inference_setup
from gpt2_jax.planning.plans import Plan
from gpt2_jax.run import samples
from gpt2_jax.storage.run_folder import RunFolder
from gpt2_jax.weights.source import Source

Metrics = dict[str, float]  # by their names in `metrics.jsonl`; `val_loss` is always one


def validation_mark(config: ConfigDict, dataset: Dataset) -> str:
    """Equal only where validation losses can be compared."""
    split, most = dataset.validation, config.train.eval_sequences
    batch = split.ordered(validation.spread(split.sequences, most)[:256]) if split else ()
    return hashlib.sha256(b"".join(part.tobytes() for part in batch)).hexdigest()


@dataclasses.dataclass(frozen=True)
class Job:
    config: ConfigDict  # resolved: no value is automatic, and `train.steps` is the length
    run: RunFolder
    mirror: RunFolder | None
    source: Source
    dataset: Dataset
    plan: Plan
    update_seconds: float  # a guess

    @property
    def validates(self) -> bool:
        return bool(self.config.train.eval_every and self.dataset.validation)

    @functools.cached_property
    def validation_mark(self) -> str:
        return validation_mark(self.config, self.dataset)

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        return self.dataset.train.lengths()

    def tokens(self, step: int) -> int:
        """Of an update, without padding."""
        split, train = self.dataset.train, self.config.train
        if not split.examples:
            return train.batch_size * split.seq_len
        return int(self._lengths[split.drawn(step, train.batch_size, train.seed)].sum())

    @functools.cached_property
    def mean_tokens(self) -> float:
        return self.config.train.batch_size * float(self._lengths.mean())

    def validate(self, weights: Weights) -> Metrics:
        assert self.dataset.validation
        found = self._measure(weights, self.dataset.validation, self.config.train.eval_sequences)
        return {f"val_{name}": value for name, value in found.items()}

    def score(self, metrics: Metrics) -> float:
        """What the best checkpoint has least of."""
        return metrics["val_loss"]

    def works(self, weights: Weights) -> bool:
        """Whether they give a finite loss on one training sequence."""
        return math.isfinite(self._measure(weights, self.dataset.train, 1)["loss"])

    def _measure(self, weights: Weights, split: Split, most: int) -> dict[str, float]:
        recipe = self.plan.recipe
        return validation.metrics(inference_setup(recipe), recipe.layout, weights, split, most)

    def sample(self, weights: Weights) -> samples.Sample:
        setup = inference_setup(self.plan.recipe, any_length=True)
        return samples.draw(setup, weights, self.source, self.dataset, self.config.train)

    def usage(self, model: str) -> str:
        """A command that puts the trained `model` to work."""
        template = self.dataset.full_template
        more = " --chat" if templates.is_dialogue(template) else " --data=FILE" * bool(template)
        return f"gpt2-jax sample --model={shlex.quote(model)}{more}"
