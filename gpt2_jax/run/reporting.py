"""Tells the user how a run goes, and has its history written. Only the leading host does."""

import collections
import math
import statistics
import sys
import time

from tqdm import tqdm

from gpt2_jax import hosts
from gpt2_jax.errors import notice
from gpt2_jax.run.history import History, Row

_LINE_SECONDS = 10  # between two lines, where there is no terminal
_RISE = 0.01  # of the validation loss over its best, which is more than noise


class Reporter:
    def __init__(
        self, history: History | None, start: int, steps: int, tokens: int, peak_rate: float | None
    ) -> None:
        """`tokens` are one update's. `peak_rate` is the tokens a second at full utilisation."""
        self.history, self._steps, self._tokens, self._peak_rate = history, steps, tokens, peak_rate
        self._rates: collections.deque[float] = collections.deque(maxlen=20)
        self._last_line, self._warned = -math.inf, False
        measured = [row for row in history.rows if "val_loss" in row] if history else []
        self._best = min(
            ((row["val_loss"], row["step"]) for row in measured), default=(math.inf, 0)
        )
        self._bar = tqdm(
            total=steps,
            initial=start,
            disable=None if history else True,
            bar_format="{n_fmt}/{total_fmt} {bar} {desc}",
            dynamic_ncols=True,
        )

    def say(self, message: str) -> None:
        if hosts.is_leader():
            notice(message)

    def update(self, row: Row) -> None:
        if not self.history:
            return
        self.history.add(row)
        self._rates.append(row["tokens_per_second"])
        if not self._bar.disable:
            self._bar.set_description_str(self._status(row), refresh=False)
            self._bar.update()
        elif time.monotonic() > self._last_line + _LINE_SECONDS or row["step"] == self._steps:
            notice(f"Step {row['step']}/{self._steps}: {self._status(row)}")
            self._last_line = time.monotonic()

    def _status(self, row: Row) -> str:
        rate = statistics.median(self._rates)
        left = tqdm.format_interval((self._steps - row["step"]) * self._tokens / rate)
        loss = "skipped" if row["loss"] is None else f"{row['loss']:.4f}"
        use = f", {rate / self._peak_rate:.0%} utilisation" if self._peak_rate else ""
        return f"loss {loss}, {rate:,.0f} tokens/s{use}, {left} left"

    def validation(self, step: int, loss: float) -> None:
        self.say(f"Step {step}: validation loss {loss:.4f}")
        best, best_step = self._best
        if loss < best:
            self._best, self._warned = (loss, step), False
        elif loss > best + _RISE and not self._warned:
            self._warned = True
            self.say(
                f"Warning: the validation loss is rising; it was {best:.4f} at step {best_step}. "
                "The model may be memorising, or the rate is too high. The run folder's path "
                "with /best added names its best checkpoint."
            )

    def sample(self, step: int, text: str, copied: str) -> None:
        if self.history:
            self.history.add_sample(step, text)
            notice(f"Sample at step {step} ({copied}):")
            tqdm.write(text + "\n", file=sys.stdout)
            sys.stdout.flush()

    def close(self) -> None:
        self._bar.close()
        if self.history:
            self.history.close()
