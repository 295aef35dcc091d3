"""A run's best validation so far, and how long it has stood."""

import dataclasses
import math
from collections.abc import Iterable

from gpt2_jax import hosts
from gpt2_jax.checkpoint import atomic
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.errors import Damaged, notice
from gpt2_jax.training import restoring
from gpt2_jax.training.history import Row, read_rows
from gpt2_jax.training.job import Job, Metrics


@dataclasses.dataclass
class Standing:
    score: float = math.inf  # lower is better
    step: int = 0
    stale: int = 0  # validations since

    @classmethod
    def of(cls, scores: dict[int, float], rows: Iterable[Row]) -> "Standing":
        """From the checkpoints' scores by step, and the metrics."""
        if not scores:
            return cls()
        step = min(scores, key=lambda step: (scores[step], step))
        return cls(scores[step], step, sum("val_loss" in r and r["step"] > step for r in rows))

    def add(self, step: int, score: float) -> bool:
        """Returns whether this is a new best."""
        if improved := score < self.score:
            self.score, self.step, self.stale = score, step, 0
        else:
            self.stale += 1
        return improved

    def is_past(self, patience: int) -> bool:
        return 0 < patience <= self.stale


def stored(run: RunFolder, mark: str, step: int) -> Standing:
    """As it was at the checkpoint `step`, on the held-out data `mark`. All hosts call this."""
    standing = hosts.together(lambda: Standing.of(run.val_losses(mark), read_rows(run, step)))
    (standing.stale,) = hosts.largest(standing.stale if hosts.is_leader() else 0)
    return standing


def to_rescore(job: Job) -> list[int]:
    """The kept steps whose score is from other held-out data. All hosts call this."""
    if not job.dataset.validation:
        return []
    return hosts.together(lambda: job.run.scored_otherwise(job.validation_mark))


def rescore(job: Job, steps: list[int]) -> None:
    for step in steps:
        try:
            metrics = job.validate(
                restoring.load_weights(job.plan.recipe, job.run.checkpoint(step), job.source)
            )
        except Damaged:
            continue  # it keeps its old score; loading it as a model reports the damage
        write_score(job, step, metrics)
        if hosts.is_leader():
            loss = metrics["val_loss"]
            notice(f"The held-out data has changed. On it, step {step} has a loss of {loss:.4f}.")


def write_score(job: Job, step: int, metrics: Metrics) -> None:
    loss = metrics["val_loss"] if math.isfinite(metrics["val_loss"]) else None
    score = [] if loss is None or job.metric == "loss" else [job.score(metrics)]

    def write() -> None:
        with atomic.writing(job.run.path):
            job.run.rescore(step, loss, job.validation_mark, *score)

    hosts.on_leader(write)
