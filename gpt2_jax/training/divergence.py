"""Counts the updates that were skipped as NaN or infinite, and gives up on a run of them."""

from gpt2_jax import hosts
from gpt2_jax.checkpoint import atomic
from gpt2_jax.errors import Diverged
from gpt2_jax.training.job import Job

MOST_SKIPS = {"float16": 25, "bfloat16": 10, "float32": 10}  # in a row; a loss scale needs longer


class Skips:
    def __init__(self, job: Job, start: int) -> None:
        self._job, self._start, self._compute = job, start, job.plan.recipe.setup.compute
        self.count = self.streak = 0

    def add(self, skipped: bool) -> None:
        self.count += skipped
        self.streak = self.streak + 1 if skipped else 0

    @property
    def too_many(self) -> bool:
        return self.streak >= MOST_SKIPS[self._compute]

    def spoil_the_end(self, step: int) -> bool:
        """At the last update, a shorter streak has no chance to end."""
        nearly_all = self.streak >= max(2, step - self._start - 1)
        return nearly_all or self.streak >= MOST_SKIPS[self._compute] // 3

    def give_up(self, step: int) -> Diverged:
        """The error to raise. No save may be under way."""
        job, first = self._job, step - max(self.streak, 1) + 1
        # The weights that gave the first bad loss are finite, but no start for another try.
        if hosts.is_leader() and self.streak and first - 1 > self._start:
            for run in filter(None, (job.run, job.mirror)):
                if first - 1 in run.steps():
                    with atomic.writing(run.path):
                        run.set_aside(first - 1)
        if good := max(job.run.steps(), default=0):
            flag, rest = " and add --allow_changes", str(job.run.checkpoint(good))
        elif job.run.has_saved():
            flag, rest = " and add --restart", "none"
        else:
            flag, rest = "", "none: the run starts anew"
        cause = (
            "too high a learning rate: lower optimizer.learning_rate from "
            f"{job.config.optimizer.learning_rate:g}{flag}"
        )
        if self._compute == "float16":
            cause += ", or else an overflow of float16: set precision.compute=float32"
        if self.streak and first == self._start + 1:
            cause = f"weights that are broken already, or {cause}"
        return Diverged(
            f"Stopped at step {step}: the loss, gradient or weights have been NaN or infinite "
            f"since step {first}. The likely cause is {cause}. The last good checkpoint is {rest}."
        )
