"""A head's predictions as users get them: rows with their results, and the task's metrics."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gpt2_jax.data import row_files, rows
from gpt2_jax.data.labelled.items import Item
from gpt2_jax.errors import UserError
from gpt2_jax.tasks import metrics
from gpt2_jax.tasks.metrics import Prediction
from gpt2_jax.weights.task import Task

_TOGETHER, _MOST_CHARACTERS = 1024, 1 << 22  # of the items that are held at once
_BY_LABEL = ("classify", "multilabel")  # which give a probability for each label

Predict = Callable[[Sequence[Item]], list[Prediction]]
Result = tuple[Item, Prediction]


def in_order(predict: Predict, items: Iterable[Item]) -> Iterator[Result]:
    for some in _groups(iter(items)):
        for item, found in zip(some, predict(some), strict=True):
            figures = found.value if found.probabilities is None else found.probabilities
            if isinstance(figures, float | np.ndarray) and not np.isfinite(figures).all():
                raise UserError(
                    f"The result for {item.where} is no number. Try compute=float32, or an "
                    "earlier checkpoint."
                )
            yield item, found


def _groups(items: Iterator[Item]) -> Iterator[list[Item]]:
    while True:
        group, size = [], 0
        for item in itertools.islice(items, _TOGETHER):
            group.append(item)
            if (size := size + len(item.text)) > _MOST_CHARACTERS:
                break
        if not group:
            return
        yield group


def value(task: Task, item: Item, found: Prediction) -> Any:
    """In what JSON can hold. A span is a dict of `start`, `end`, `label` and `text`."""
    if task.kind == "tag":
        return [
            span._asdict() | {"text": item.own_text[span.start : span.end]} for span in found.value
        ]
    return found.value


def probabilities(task: Task, results: Iterable[Result]) -> np.ndarray | list[np.ndarray]:
    if task.kind == "regress":
        raise UserError("A regressor's number has no probability. Call predict.")
    each = [np.asarray(found.probabilities, np.float64) for _, found in results]
    return np.reshape(each, (-1, len(task.labels))) if task.kind in _BY_LABEL else each


def row(task: Task, item: Item, found: Prediction) -> dict[str, object]:
    """The item's own row, with `prediction`, and `probabilities` where they apply."""
    cells, results = rows.plain(item.cells), {"prediction": value(task, item, found)}
    if found.probabilities is not None:
        shares = [float(f"{share:.6g}") for share in found.probabilities]
        by_label = zip(map(str, task.labels), shares, strict=True)
        results["probabilities"] = dict(by_label) if task.kind in _BY_LABEL else shares
    return row_files.joined(cells, results)


def scored(task: Task, results: Iterable[Result], write: row_files.Write | None) -> dict[str, Any]:
    """The task's metrics, with `classes` where it has some."""
    items, predictions = [], []
    for item, found in results:
        if write:
            write(row(task, item, found))
        items.append(item._replace(text="", turns=(), cells={}))
        predictions.append(Prediction(found.value))
    table = metrics.by_class(task, items, predictions)
    figures: dict[str, Any] = dict(metrics.metrics(task, items, predictions))
    return figures | ({"classes": table} if table else {}) | {"examples": len(items)}
