"""The training loop: updates, and between them validation, samples and saves."""

import collections
import concurrent.futures
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from gpt2_jax import hosts
from gpt2_jax.data.dataset import Batch
from gpt2_jax.errors import Diverged
from gpt2_jax.model.hardware import training_flops
from gpt2_jax.planning import recipes
from gpt2_jax.run import signals
from gpt2_jax.run.history import History, Row
from gpt2_jax.run.job import Job
from gpt2_jax.run.reporting import Reporter
from gpt2_jax.run.saving import Saver
from gpt2_jax.run.watchdog import Watchdog
from gpt2_jax.step import steps
from gpt2_jax.step.optimizers import Schedule
from gpt2_jax.step.state import State

MOST_SKIPS = {"float16": 25, "bfloat16": 10, "float32": 10}  # in a row; a loss scale needs longer
_QUICK = 2.0  # seconds; a slower update hides the host's work without one queued behind it
_AGREE_EVERY = 10  # updates, since asking the other hosts waits for the devices
_PROFILED = (3, 6)  # updates after the start


def _prefetched(job: Job, numbers: range) -> Iterator[Batch]:
    with concurrent.futures.ThreadPoolExecutor(1) as worker:
        ahead: collections.deque[concurrent.futures.Future] = collections.deque()
        for step in numbers:
            ahead.append(
                worker.submit(steps.device_batch, job.plan.recipe, job.dataset.train, step)
            )
            if len(ahead) > 2:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


class Loop:
    """Owns the state, which every update replaces."""

    def __init__(
        self,
        job: Job,
        state: State,
        began: float,
        on_update: Callable[[Row], Any] | None,
        abort: signals.Abort | None,
    ) -> None:
        self.job, self.state, self._train = job, state, job.config.train
        self._on_update, self._abort = on_update, abort
        self._start = self.step = int(state.step)
        self._schedule = recipes.built(Schedule, job.config.optimizer.to_dict())
        self._deadline = began + (self._train.max_hours * 3600 or math.inf)
        self._best = min(job.run.val_losses(job.validation_mark).values(), default=math.inf)
        self._pending: collections.deque[tuple[int, jax.Array]] = collections.deque()
        self._failure: BaseException | None = None  # from `on_update`
        self._skipped = self._streak = 0
        self._save_owed = False

    def run(self) -> None:
        job, recipe = self.job, self.job.plan.recipe
        self._tokens = recipe.batch_size * recipe.seq_len
        flops = training_flops(recipe.setup.shape, recipe.seq_len) / recipe.setup.mesh.size
        peak = job.plan.target.hardware.peak_flops
        with contextlib.ExitStack() as self._exits:
            self._signals = self._exits.enter_context(signals.caught(self._abort))
            history = hosts.on_leader(lambda: History(job.run, self._start))
            self._reporter = Reporter(
                history, self._start, self._train.steps, self._tokens, peak and peak / flops
            )
            self._saver = Saver(job.run, job.mirror, self._train.keep_checkpoints)
            guess = self._tokens * flops / (0.1 * peak if peak else 1e11)
            self._watchdog = Watchdog(self._train.watchdog_minutes * 60, guess, self._abort)
            for part in (self._reporter, self._saver, self._watchdog):
                self._exits.callback(part.close)
            if self._start:
                self._saver.back_up()
            else:
                self._look(self._train.eval_every > 0, self._train.sample_every > 0)
            self._updates()
        self._conclude()

    def _updates(self) -> None:
        numbers = range(self._start + 1, self._train.steps + 1)
        batches = self._exits.enter_context(contextlib.closing(_prefetched(self.job, numbers)))  # type: ignore
        self._finished_at = self._saved_at = time.monotonic()
        for step in numbers:
            self._profile(step - self._start)
            with self._watchdog.watching(step):
                rate = np.float32(self._schedule.rate(step))
                self.state, loss = self.job.plan.step(self.state, next(batches), rate)
                self.step = step
                self._pending.append((step, loss))
                earlier = self._oldest_row() if len(self._pending) > 1 else None
            if earlier:
                self._record(earlier)
            if self._after_update(step):
                return

    def _after_update(self, step: int) -> bool:
        """Returns whether to stop. Waits for the device only if something is due."""
        last = step == self._train.steps
        validate, sample, save = (
            every > 0 and (last or step % every == 0)
            for every in (self._train.eval_every, self._train.sample_every, self._train.save_every)
        )
        self._saver.check()
        stop, late = self._wishes(step)
        quick = (self._watchdog.usual or math.inf) < _QUICK
        if quick and not any([last, validate, sample, save, stop, late, self._save_owed]):
            return False
        with self._watchdog.watching(step):
            row = self._oldest_row()
        row |= self._look(validate and not stop, sample and not stop)
        self._record(row)
        stop = stop or self._wishes(step)[0]  # one may have come while we waited
        improved = self._train.save_every > 0 and row.get("val_loss", math.inf) < self._best
        self._save_owed |= save or late or improved
        if last and self._streak >= max(2, step - self._start - 1):
            raise self._diverged(step)
        # While updates fail, a save would only push good checkpoints out.
        if last or stop or (self._save_owed and not self._streak):
            self._save(row, last or stop)
        return stop

    def _wishes(self, step: int) -> list[bool]:
        """Whether any host wants to stop, and whether a save is due by the clock."""
        if jax.process_count() > 1 and step % _AGREE_EVERY:
            return [False, False]
        now = time.monotonic()
        stop = bool(self._signals or self._failure) or now > self._deadline
        late = 0 < self._train.save_minutes * 60 < now - self._saved_at
        with self._watchdog.watching(step):
            return [bool(wish) for wish in hosts.largest(stop, late)]

    def _oldest_row(self) -> Row:
        step, loss = self._pending.popleft()
        value, now = float(loss), time.monotonic()
        seconds, self._finished_at = max(now - self._finished_at, 1e-6), now
        self._watchdog.finished(seconds)
        return {
            "step": step,
            "loss": value if math.isfinite(value) else None,
            "learning_rate": self._schedule.rate(step),
            "tokens_per_second": round(self._tokens / seconds, 3),
        }

    def _record(self, row: Row) -> None:
        self._reporter.update(row)
        self._streak = self._streak + 1 if row["loss"] is None else 0
        self._skipped += row["loss"] is None
        if self._on_update and not self._failure:
            try:
                self._on_update(dict(row))
            except Exception as error:  # raised again once the run is saved
                self._failure = error
        if self._streak >= MOST_SKIPS[self.job.plan.recipe.setup.compute]:
            raise self._diverged(row["step"])

    def _look(self, validate: bool, sample: bool) -> Row:
        """Validates and samples, as asked. Returns what that adds to the step's row."""
        extra = {}
        if validate and self.job.validates:
            loss = self.job.val_loss(self.state.weights)
            self._reporter.validation(self.step, loss)
            extra = {"val_loss": loss} if math.isfinite(loss) else {}
        if sample:
            self._reporter.sample(self.step, *self.job.sample(self.state.weights))
        return extra

    def _save(self, row: Row, last: bool) -> None:
        if self._reporter.history:
            self._reporter.history.secure(last)
        facts = {"val_loss": row.get("val_loss"), "validation": self.job.validation_mark}
        try:
            self._saver.save(self.job.plan.recipe, self.state, facts)
        except Diverged:
            raise self._diverged(self.step) from None
        if not self.job.plan.saves_in_background:
            self._saver.wait()
        self._best = min(self._best, row.get("val_loss", math.inf))
        self._saved_at, self._save_owed = time.monotonic(), False

    def _profile(self, count: int) -> None:
        if self._train.profile and count == _PROFILED[0]:
            self._trace = self._exits.enter_context(contextlib.ExitStack())
            self._trace.enter_context(jax.profiler.trace(str(self.job.run.path / "profile")))
        elif self._train.profile and count == _PROFILED[1]:
            jax.block_until_ready(self.state)
            self._trace.close()

    def _diverged(self, step: int) -> Diverged:
        self._saver.close()
        first = step - max(self._streak, 1) + 1
        # The weights that gave the first bad loss are finite, but no start for another try.
        if hosts.is_leader() and self._streak and first - 1 > self._start:
            for run in filter(None, (self.job.run, self.job.mirror)):
                if first - 1 in run.steps():
                    run.set_aside(first - 1)
        good = self.job.run.steps()
        cause = (
            "too high a learning rate: lower optimizer.learning_rate from "
            f"{self._schedule.learning_rate:g} and add --allow_changes"
        )
        if self.job.plan.recipe.setup.compute == "float16":
            cause += ", or else an overflow of float16: set precision.compute=float32"
        if first == self._start + 1:
            cause = f"weights that are broken already, or {cause}"
        return Diverged(
            f"Stopped at step {step}: the loss, gradient or weights have been NaN or infinite "
            f"since step {first}. The likely cause is {cause}. The last good checkpoint is "
            f"{self.job.run.checkpoint(good[0]) if good else 'none: the run starts anew'}."
        )

    def _conclude(self) -> None:
        path = self.job.run.path
        if self._skipped:
            self._reporter.say(f"Skipped {self._skipped} update(s) that were NaN or infinite.")
        if self.step == self._train.steps:
            self._reporter.say(f"Finished {self.step} updates. The model is in {path}.")
        else:
            timed_out = time.monotonic() > self._deadline
            self._reporter.say(
                f"Stopped{' by train.max_hours' * timed_out} and saved at step {self.step} in "
                f"{path}. Run the same command again to resume."
            )
        if self._failure:
            raise self._failure
        if self._signals:
            raise signals.Interrupted(self._signals[0])
