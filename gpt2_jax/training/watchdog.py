"""Notices an update that takes far longer than usual."""

import collections
import contextlib
import statistics
import sys
import threading
import traceback
from collections.abc import Iterator

from gpt2_jax.errors import notice
from gpt2_jax.training.signals import Abort

HUNG = 5  # the command's exit code
TIMES_USUAL = 20
_TICK = 0.25


class Watchdog:
    """Warns from a thread when an update hangs, and ends the process if it is given `abort`."""

    def __init__(self, least: float, guess: float, abort: Abort | None) -> None:
        """Allows `least` seconds or more (0 is off). `guess` stands in for a first update."""
        self._least, self._guess, self._abort = least, guess, abort
        self._durations: collections.deque[float] = collections.deque(maxlen=20)
        self._waited, self._step = 0.0, 0  # step 0: not watching
        self._trainer, self._closed = threading.get_ident(), threading.Event()
        if least:
            threading.Thread(target=self._watch, daemon=True).start()

    @property
    def usual(self) -> float | None:
        """Returns the median seconds of the recent updates, or None before the first."""
        return statistics.median(self._durations.copy()) if self._durations else None

    def finished(self, seconds: float) -> None:
        """Counts an update that took `seconds`."""
        self._durations.append(seconds)

    @contextlib.contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """Watches the block, which belongs to the update `step`."""
        self._waited, self._step = 0.0, step
        try:
            yield
        finally:
            self._step = 0

    def _watch(self) -> None:
        # Ticks are counted, not the clock, so a process that was suspended has not hung.
        while not self._closed.wait(_TICK):
            self._waited += _TICK
            usual = self.usual or self._guess
            if self._step and self._waited > max(self._least, TIMES_USUAL * usual):
                self._report_hang(usual)

    def _report_hang(self, usual: float) -> None:
        stack = "".join(traceback.format_stack(sys._current_frames()[self._trainer])[-8:])
        fix = "Run the same command" if self._abort else "Restart the kernel and run it"
        notice(
            f"Warning: step {self._step} has taken {self._waited:.0f} s, where {usual:.2g} s is "
            f"usual. It hangs here:\n{stack}{fix} again to resume from the last save."
        )
        self._step = 0
        if self._abort:
            self._abort(HUNG)

    def close(self) -> None:
        """Ends the thread."""
        self._closed.set()
