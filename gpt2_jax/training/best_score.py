"""Tracks a run's best validation score, which picks the best checkpoint and stops a run early."""

import dataclasses
import math
from collections.abc import Iterable

from gpt2_jax import hosts
from gpt2_jax.checkpoint import atomic
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.errors import Damaged, notice
from gpt2_jax.training import restoring
from gpt2_jax.training.history import MetricsRow, read_rows
from gpt2_jax.training.spec import Metrics, RunSpec


@dataclasses.dataclass
class BestScore:
    """Holds the best validation score so far, its step, and the number of validations since."""

    score: float = math.inf  # lower is better
    step: int = 0
    stale: int = 0  # validations since

    @classmethod
    def of(cls, scores: dict[int, float], rows: Iterable[MetricsRow]) -> "BestScore":
        """Returns the best of the checkpoints' scores, which are given by step."""
        if not scores:
            return cls()
        step = min(scores, key=lambda step: (scores[step], step))
        return cls(scores[step], step, sum("val_loss" in r and r["step"] > step for r in rows))

    def add(self, step: int, score: float) -> bool:
        """Counts a validation, and returns whether it is a new best."""
        if improved := score < self.score:
            self.score, self.step, self.stale = score, step, 0
        else:
            self.stale += 1
        return improved

    def is_past(self, patience: int) -> bool:
        """Returns whether `patience` validations have brought no new best. With 0, it never is."""
        return 0 < patience <= self.stale


def stored_best(run: RunFolder, mark: str, step: int) -> BestScore:
    """Returns the best score as it stood at `step`, on the held-out data `mark`.

    All hosts call this together.
    """
    best = hosts.together(lambda: BestScore.of(run.val_losses(mark), read_rows(run, step)))
    (best.stale,) = hosts.largest(best.stale if hosts.is_leader() else 0)
    return best


def to_rescore(spec: RunSpec) -> list[int]:
    """Returns the kept steps whose score is from other held-out data. All hosts call this."""
    if not spec.dataset.validation:
        return []
    return hosts.together(lambda: spec.run.scored_otherwise(spec.validation_mark))


def rescore(spec: RunSpec, steps: list[int]) -> None:
    """Validates the checkpoints of `steps` again, on today's held-out data."""
    for step in steps:
        try:
            metrics = spec.validate(
                restoring.load_weights(
                    spec.plan.step_config, spec.run.checkpoint(step), spec.source
                )
            )
        except Damaged:
            continue  # it keeps its old score; loading it as a model reports the damage
        write_score(spec, step, metrics)
        if hosts.is_leader():
            loss = metrics["val_loss"]
            notice(f"The held-out data has changed. On it, step {step} has a loss of {loss:.4f}.")


def write_score(spec: RunSpec, step: int, metrics: Metrics) -> None:
    """Stores a validation's result in the checkpoint of `step`."""
    loss = metrics["val_loss"] if math.isfinite(metrics["val_loss"]) else None
    score = [] if loss is None or spec.metric == "loss" else [spec.score(metrics)]

    def write() -> None:
        with atomic.writing(spec.run.path):
            spec.run.rescore(step, loss, spec.validation_mark, *score)

    hosts.on_leader(write)
