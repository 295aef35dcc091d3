"""What a run writes beside its checkpoints: metrics, TensorBoard events, the plot and samples."""

import concurrent.futures
import contextlib
import json
import os
import time
from collections.abc import Callable

from gpt2_jax.checkpoint import atomic, files, records
from gpt2_jax.checkpoint.metrics import Row as Row
from gpt2_jax.checkpoint.metrics import read_rows as read_rows
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.errors import UserError
from gpt2_jax.training import events, plot

_WRITE_SECONDS = 0.5  # the rows of quick updates are written together
_PLOT_SECONDS = 30  # drawing takes as long as several of them


def _lines(rows: list[Row]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode()


class _Worker:
    """Does jobs in order, in a thread. An error comes out of a later call."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._jobs: list[concurrent.futures.Future[None]] = []

    def add(self, job: Callable[..., None], *arguments: object) -> None:
        while self._jobs and self._jobs[0].done():
            self._jobs.pop(0).result()
        self._jobs.append(self._thread.submit(job, *arguments))

    def wait(self) -> None:
        while self._jobs:
            self._jobs.pop(0).result()

    def close(self) -> None:
        self._thread.shutdown()


class History:
    """Writes in threads, so that no update waits for a disk or a plot.

    It forgets what came after the checkpoint `step`, since those updates will run again.
    """

    def __init__(self, run: RunFolder, step: int) -> None:
        self._run, self.rows = run, read_rows(run, step)
        self._remote, self._event_file = files.is_remote(run.path), run.events / events.new_name()
        self._logs, self._plots = _Worker(), _Worker()
        self._written, self._written_at, self._plotted_at = len(self.rows), 0.0, time.monotonic()
        self._write_all(self.rows)
        with atomic.writing(run.path):
            for name in run.sample_names():
                if int(name.removesuffix(".txt")) > step:
                    files.discard(run.samples / name)
            for name in files.names(run.events):
                ours = events.NAME.fullmatch(atomic.final_name(name) or name)
                if ours and name != self._event_file.name:
                    files.discard(run.events / name)
        self._stale_plot = files.exists(run.plot)

    def _write_all(self, rows: list[Row]) -> None:
        with atomic.writing(self._run.path):
            records.write_bytes(self._run.metrics, _lines(rows))
            content = events.header() + b"".join(map(events.of_row, rows))
            records.write_bytes(self._event_file, content)

    def _append(self, rows: list[Row], durable: bool) -> None:
        with atomic.writing(self._run.path):
            with open(self._run.metrics, "ab") as file:
                file.write(_lines(rows))
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            with open(self._event_file, "ab") as file:
                file.write(b"".join(map(events.of_row, rows)))

    def _write_new(self, durable: bool = False) -> None:
        new, self._written = self.rows[self._written :], len(self.rows)
        self._written_at = time.monotonic()
        if not self._remote:
            self._logs.add(self._append, new, durable)
        elif durable:  # a bucket cannot append
            self._logs.add(self._write_all, list(self.rows))

    def _plot(self, rows: list[Row]) -> None:
        with atomic.writing(self._run.plot):
            records.write_bytes(self._run.plot, plot.draw(rows))

    def _replot(self, now: bool) -> None:
        if self.rows and (now or time.monotonic() > self._plotted_at + _PLOT_SECONDS):
            self._plotted_at, self._stale_plot = time.monotonic(), False
            self._plots.add(self._plot, list(self.rows))

    def add(self, row: Row) -> None:
        self.rows.append(row)
        if time.monotonic() > self._written_at + _WRITE_SECONDS:
            self._write_new()
        if "val_loss" in row:
            self._replot(now=False)

    def amend(self, row: Row) -> None:
        """Replaces the row of the step that the run resumes from."""
        self.rows = [old for old in self.rows if old["step"] != row["step"]] + [row]
        self._written = len(self.rows)
        self._logs.add(self._write_all, list(self.rows))
        self._logs.wait()

    def add_sample(self, step: int, text: str) -> None:
        with atomic.writing(self._run.samples):
            records.write_bytes(self._run.samples / f"{step:07d}.txt", text.encode())

    def secure(self, final: bool) -> None:
        """Before a save, so that no checkpoint is ahead of the metrics."""
        self._write_new(durable=True)
        self._replot(now=final)
        self._logs.wait()
        if final:  # the last backup takes it along
            self._plots.wait()

    def close(self) -> None:
        """Never raises for a write: what a save needed was reported by `secure`."""
        with contextlib.suppress(UserError):
            self._write_new()
            self._replot(now=self._stale_plot)
        self._logs.close()
        self._plots.close()
