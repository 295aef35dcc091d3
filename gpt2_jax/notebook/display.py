"""Shows a live plot of the loss, and user errors without a traceback, through IPython."""

import time
from types import TracebackType

from IPython import get_ipython
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import Image, Markdown, display

from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.errors import UserError
from gpt2_jax.training import history

_SECONDS = 10  # between two drawings


def shorten_errors() -> None:
    """Makes IPython show a `UserError` without its traceback. The error still stops "Run all"."""

    def show(
        shell: InteractiveShell,
        kind: type[BaseException],
        error: BaseException,
        stack: TracebackType,
        tb_offset: int | None = None,
    ) -> None:
        shell.showtraceback((kind, error, stack), exception_only=True)

    if shell := get_ipython():
        shell.set_custom_exc((UserError,), show)


class LivePlot:
    """Keeps one plot of the run's losses up to date, including those from before a resume."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._due = run, 0.0
        self._picture = display(Markdown("The loss will be plotted here."), display_id=True)

    def on_update(self, _: history.MetricsRow) -> None:
        """Redraws the plot, unless it was drawn in the last few seconds."""
        if time.monotonic() > self._due:
            self.draw()

    def draw(self) -> None:
        """Draws the plot from the run's `metrics.jsonl`."""
        if (rows := history.read_rows(self._run, 2**31)) and self._picture:
            self._picture.update(Image(history.plot_png(rows)))
        self._due = time.monotonic() + _SECONDS
