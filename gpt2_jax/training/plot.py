"""Draws a run's losses."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_MOST_POINTS = 2000  # more would show nothing more, and take longer


def draw(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """A PNG of the rows of `metrics.jsonl`."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(7, 4))
    axes = figure.add_axes((0.1, 0.13, 0.87, 0.83), xlabel="update", ylabel="loss")
    for label, points in curves(rows).items():
        marker = "o" if label == "validation" else "." * (len(points) < 50)
        axes.plot(*points.T, label=label, marker=marker, linewidth=1)
        axes.legend(loc="upper right")
    axes.grid(alpha=0.3)
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def curves(rows: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """[points, 2] of step and loss. A long curve is averaged over neighbouring steps."""

    def points(key: str) -> list[tuple[int, float]]:
        return [(row["step"], row[key]) for row in rows if row.get(key) is not None]

    start = [(0, loss) for _, loss in points("start_val_loss")]
    found = {"training": points("loss"), "validation": start + points("val_loss")}
    return {label: _thinned(np.array(line, float)) for label, line in found.items() if line}


def _thinned(points: np.ndarray) -> np.ndarray:
    starts = np.arange(0, len(points), -(-len(points) // _MOST_POINTS))
    return np.add.reduceat(points, starts) / np.diff(starts, append=len(points))[:, None]
