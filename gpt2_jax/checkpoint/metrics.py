"""Reads a run's `metrics.jsonl`."""

import contextlib
import json
import math

from gpt2_jax.aliases import Json
from gpt2_jax.checkpoint import files
from gpt2_jax.checkpoint.run_folder import RunFolder

MetricsRow = Json  # a line of `metrics.jsonl`: `step`, and numbers or None by name


def read_rows(run: RunFolder, last_step: float = math.inf) -> list[MetricsRow]:
    """Returns each step's row once, up to `last_step`. A kill may have cut a line short."""
    rows = {}
    for line in (files.read(run.metrics) or b"").splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
            row = json.loads(line)
            if (step := int(row["step"])) > 0:
                rows[step] = {name: _finite(x) for name, x in row.items()} | {"step": step}
                if rows[step].get("val_loss", 0) is None:
                    del rows[step]["val_loss"]
    return [rows[step] for step in sorted(rows) if step <= last_step]


def _finite(value: object) -> float | None:
    """Another program may have written NaN, which JSON does not have, or anything else."""
    return value if isinstance(value, int | float) and abs(value) < 1e308 else None
