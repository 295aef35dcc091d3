"""Shows the loss as it falls, and mistakes without a stack, through IPython."""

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
    """Has IPython show a `UserError` without its stack. It still stops "Run all"."""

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
    """Keeps one picture of all the run's losses up to date, those before a resume too."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._due = run, 0.0
        self._picture = display(Markdown("The loss will be plotted here."), display_id=True)

    def on_update(self, _: history.MetricsRow) -> None:
        """Draws the picture again if it is old enough."""
        if time.monotonic() > self._due:
            self.draw()

    def draw(self) -> None:
        """Draws the picture from the run's `metrics.jsonl`."""
        if (rows := history.read_rows(self._run, 2**31)) and self._picture:
            self._picture.update(Image(history.plot_png(rows)))
        self._due = time.monotonic() + _SECONDS
