"""Turns a head's predictions into what users get: values, output rows and the task's metrics."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gpt2_jax.data import row_files, rows
from gpt2_jax.data.labelled.items import Item
from gpt2_jax.errors import UserError
from gpt2_jax.tasks import head_kind
from gpt2_jax.tasks.head_kind import Prediction
from gpt2_jax.weights.task import TaskRecord

_TOGETHER, _MOST_CHARACTERS = 1024, 1 << 22  # of the items that are held at once

Predict = Callable[[Sequence[Item]], list[Prediction]]
ItemResult = tuple[Item, Prediction]


def in_order(predict: Predict, items: Iterable[Item]) -> Iterator[ItemResult]:
    """Yields each item with its prediction, a group at a time. It refuses a non-finite result."""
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


def value(task: TaskRecord, item: Item, found: Prediction) -> Any:
    """Returns a prediction as JSON data. A span is a dict of `start`, `end`, `label` and `text`."""
    return head_kind.of(task).value(item, found)


def probabilities(task: TaskRecord, results: Iterable[ItemResult]) -> np.ndarray | list[np.ndarray]:
    """Returns probabilities [items, labels], or for spans or candidates an array for each item."""
    if task.declared.problem == "regression":
        raise UserError("A regressor's number has no probability. Call predict.")
    each = [np.asarray(found.probabilities, np.float64) for _, found in results]
    is_table = head_kind.of(task).has_label_probabilities
    return np.reshape(each, (-1, len(task.labels))) if is_table else each


def row(task: TaskRecord, item: Item, found: Prediction) -> dict[str, object]:
    """Returns the item's row with `prediction` added, and `probabilities` where they apply."""
    cells, results = rows.plain(item.cells), {"prediction": value(task, item, found)}
    if found.probabilities is not None:
        shares = [float(f"{share:.6g}") for share in found.probabilities]
        is_named = head_kind.of(task).has_label_probabilities
        by_label = zip(map(str, task.labels), shares, strict=True)
        results["probabilities"] = dict(by_label) if is_named else shares
    return row_files.joined(cells, results)


def scored(
    task: TaskRecord, results: Iterable[ItemResult], write: row_files.Write | None
) -> dict[str, Any]:
    """Returns the task's metrics, with a table `classes` if the task has classes."""
    kind, kept = head_kind.of(task), []
    for item, found in results:
        if write:
            write(row(task, item, found))
        kept.append((item._replace(text="", turns=(), cells={}), Prediction(found.value)))
    table = kind.by_class(task, kept)
    figures: dict[str, Any] = dict(kind.metrics(task, kept))
    return figures | ({"classes": table} if table else {}) | {"examples": len(kept)}
