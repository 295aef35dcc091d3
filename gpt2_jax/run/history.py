"""What a run writes beside its checkpoints: metrics, TensorBoard events, the plot and samples."""

import contextlib
import io
import json
import os
import time
from typing import Any

from gpt2_jax.storage import atomic, records
from gpt2_jax.storage.run_folder import RunFolder, discard

Row = dict[str, Any]

_PLOT_SECONDS = 30  # drawing takes as long as several fast updates


def read_rows(run: RunFolder, last_step: int) -> list[Row]:
    """Each step once, up to `last_step`. A kill may have cut a line short."""
    rows = {}
    for line in run.metrics.read_bytes().splitlines() if run.metrics.exists() else []:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            row = json.loads(line)
            rows[int(row["step"])] = row
    return [rows[step] for step in sorted(rows) if step <= last_step]


def _line(row: Row) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"


def _event(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event

    return Event(wall_time=time.time(), **fields).SerializeToString()


class History:
    """Forgets what came after the checkpoint `step`, since those updates will run again."""

    def __init__(self, run: RunFolder, step: int) -> None:
        # Only a trainer should wait for this import, which loads PyTorch where that is installed.
        from tensorboardX.record_writer import RecordWriter

        self._run, self.rows, self._plotted = run, read_rows(run, step), 0.0
        with atomic.writing(run.path):
            self._write_all()
            for sample in run.samples.glob("*.txt") if run.samples.exists() else []:
                if sample.stem.isdecimal() and int(sample.stem) > step:
                    sample.unlink()
            if run.events.exists():
                discard(run.events)
            run.events.mkdir()
            self._events = RecordWriter(f"{run.events}/events.out.tfevents.{int(time.time())}.run")
            self._events.write(_event(file_version="brain.Event:2"))
            for row in self.rows:
                self._add_event(row)
        if run.plot.exists():
            self.plot()

    def _write_all(self) -> None:
        records.write_bytes(self._run.metrics, b"".join(map(_line, self.rows)))

    def _add_event(self, row: Row) -> None:
        numbers = {tag: x for tag, x in row.items() if tag != "step" and x is not None}
        values = [{"tag": tag, "simple_value": x} for tag, x in numbers.items()]
        self._events.write(_event(step=row["step"], summary={"value": values}))

    def add(self, row: Row) -> None:
        self.rows.append(row)
        with atomic.writing(self._run.path):
            self._add_event(row)
            if not records.is_remote(self._run.path):  # a bucket cannot append: see `secure`
                self._events.flush()
                with open(self._run.metrics, "ab") as file:
                    file.write(_line(row))
        if time.monotonic() > self._plotted + _PLOT_SECONDS and "val_loss" in row:
            self.plot()

    def secure(self, last: bool) -> None:
        """Before a save, so that no checkpoint is ahead of the metrics."""
        with atomic.writing(self._run.path):
            if records.is_remote(self._run.path):
                self._write_all()
                self._events.flush()
            else:
                with open(self._run.metrics, "ab") as file:
                    os.fsync(file.fileno())
        if last or time.monotonic() > self._plotted + _PLOT_SECONDS:
            self.plot()

    def add_sample(self, step: int, text: str) -> None:
        records.write_bytes(self._run.samples / f"{step:07d}.txt", text.encode())

    def plot(self) -> None:
        from matplotlib.figure import Figure  # slow to import

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="update", ylabel="loss")
        for key, label, marker in (("loss", "training", ""), ("val_loss", "validation", "o")):
            if rows := [row for row in self.rows if row.get(key) is not None]:
                points = [row["step"] for row in rows], [row[key] for row in rows]
                axes.plot(
                    *points, label=label, marker=marker or "." * (len(rows) < 50), linewidth=1
                )
                axes.legend(loc="upper right")
        axes.grid(alpha=0.3)
        figure.savefig(image := io.BytesIO(), format="png")
        records.write_bytes(self._run.plot, image.getvalue())
        self._plotted = time.monotonic()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported already
            self._events.close()
