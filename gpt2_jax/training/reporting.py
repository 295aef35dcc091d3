"""Tells the user how a run goes, and has its history written. Only the leading host does."""

import collections
import contextlib
import math
import statistics
import sys
import time

from tqdm import tqdm

from gpt2_jax.errors import notice
from gpt2_jax.planning.workload import Workload
from gpt2_jax.training.history import History, Row
from gpt2_jax.training.job import Job, Metrics
from gpt2_jax.training.samples import Sample
from gpt2_jax.training.standing import Standing

_LINE_SECONDS = 10  # between two lines, where there is no terminal
_BAR_SECONDS = 0.1
_RISE = 0.01  # of the validation's score over its best, which is more than noise
_FALL = 0.05  # the same, for a metric such as the accuracy on a hundred rows


def _has_terminal() -> bool:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # either may be None, or closed
        sys.stdout.flush()  # as tqdm does when it makes a bar
        sys.stderr.flush()
        return sys.stderr.isatty()
    return False


class Reporter:
    """`history` is None on the other hosts. Output that cannot be shown is dropped."""

    def __init__(self, job: Job, history: History | None, start: int) -> None:
        self._job, self._history, self._steps = job, history, job.config.train.steps
        setup, peak = job.plan.recipe.setup, job.plan.target.hardware.peak_flops
        work = Workload(job.plan.recipe.objective)
        flops = work.token_flops(setup.shape, job.plan.recipe.seq_len) / setup.mesh.size
        self._peak_rate = peak and peak / flops  # tokens a second at full utilisation
        self._rates: collections.deque[float] = collections.deque(maxlen=20)
        self._shown_at, self._warned_of = -math.inf, -1
        self._bar = None
        if history and _has_terminal():
            layout = "{n_fmt}/{total_fmt} {bar} {desc}"
            self._bar = tqdm(
                total=self._steps, initial=start, bar_format=layout, dynamic_ncols=True
            )

    def update(self, row: Row, seconds_left: float) -> None:
        if not self._history:
            return
        self._history.add(row)
        self._rates.append(row["tokens_per_second"])
        pause = _LINE_SECONDS if self._bar is None else _BAR_SECONDS
        if time.monotonic() < self._shown_at + pause and row["step"] < self._steps:
            return
        self._shown_at = time.monotonic()
        if self._bar is None:
            notice(f"Step {row['step']}/{self._steps}: {self._status(row, seconds_left)}")
        else:
            with contextlib.suppress(OSError, ValueError):
                self._bar.n = row["step"]
                self._bar.set_description_str(self._status(row, seconds_left))

    def _status(self, row: Row, seconds_left: float) -> str:
        rate = max(statistics.median(self._rates), 1e-3)
        left = tqdm.format_interval(seconds_left)
        loss = "skipped" if row["loss"] is None else f"{row['loss']:.4f}"
        use = f", {rate / self._peak_rate:.0%} utilisation" if self._peak_rate else ""
        return f"loss {loss}, lr {row['learning_rate']:.2e}, {rate:,.0f} tokens/s{use}, {left} left"

    def validation(self, step: int, metrics: Metrics, best: Standing) -> None:
        """`best` does not count this one yet."""
        if not self._history:
            return
        figures = (f"{name.removeprefix('val_')} {value:.4f}" for name, value in metrics.items())
        notice(f"Step {step}: validation {', '.join(figures)}")
        is_loss = self._job.metric == "loss"
        worse = self._job.score(metrics) > best.score + (_RISE if is_loss else _FALL)
        if worse and self._warned_of != best.step:
            self._warned_of = best.step
            trend = "loss is rising" if is_loss else f"{self._job.metric} is falling"
            notice(
                f"Warning: the validation {trend}; it was best at step {best.step}. "
                "The model may be memorising, or the rate is too high. The run's name means its "
                "best checkpoint, not its last."
            )

    def sample(self, step: int, sample: Sample) -> None:
        if not self._history:
            return
        self._history.add_sample(step, sample.text)
        notice(f"Sample at step {step} ({sample.remark}):")
        if sys.stdout is not None:
            with contextlib.suppress(OSError, ValueError):
                tqdm.write(sample.text + "\n", file=sys.stdout)
                sys.stdout.flush()

    def last_row(self, step: int) -> Row:
        """That of the checkpoint `step`, as far as this host has it."""
        rows = self._history.rows[-1:] if self._history else []
        return next((row for row in rows if row["step"] == step), {"step": step, "loss": None})

    def amend(self, row: Row) -> None:
        if self._history:
            self._history.amend(row)

    def secure(self, final: bool) -> None:
        if self._history:
            self._history.secure(final)

    def close(self) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError, ValueError):
                self._bar.close()
        if self._history:
            self._history.close()
