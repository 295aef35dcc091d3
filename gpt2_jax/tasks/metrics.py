"""How well predictions match their items' labels."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt2_jax.data.labelled.items import Item, key
from gpt2_jax.weights.task import Task


class Prediction(NamedTuple):
    # By the task: a label, a list of labels, a float, a list of Spans, or a candidate's index.
    value: Any
    probabilities: np.ndarray | None = None  # of the labels, the candidates or the spans


def metrics(
    task: Task, items: Sequence[Item], predictions: Sequence[Prediction]
) -> dict[str, float]:
    """The task's metrics. Every item must have a label."""
    pairs = [(item.label, found.value) for item, found in zip(items, predictions, strict=True)]
    if task.kind == "regress":
        from scipy.stats import rankdata  # comes with JAX

        both = np.array(pairs, np.float64).T
        return {"pearson": _correlation(both), "spearman": _correlation(rankdata(both, axis=1))}
    if task.kind == "choose":
        hits = [x.candidates[a] == x.candidates[b] for x, (a, b) in zip(items, pairs, strict=True)]
        return {"hits_at_1": float(np.mean(hits))}
    if task.kind == "tag":
        right = sum(len(set(truth) & set(found)) for truth, found in pairs)
        return {"span_f1": 2 * right / max(1, sum(len(a) + len(b) for a, b in pairs))}
    table = by_class(task, items, predictions)
    macro = {"macro_f1": float(np.mean([row["f1"] for row in table] or 0.0))}
    if task.kind == "multilabel":
        return macro
    return {"accuracy": float(np.mean([key(a) == key(b) for a, b in pairs]))} | macro


def by_class(
    task: Task, items: Sequence[Item], predictions: Sequence[Prediction]
) -> list[dict[str, Any]]:
    """The `precision`, `recall`, `f1` and `support` of each `label` that is true or predicted."""
    from sklearn.metrics import precision_recall_fscore_support

    if task.kind in ("regress", "choose"):
        return []
    # Each class's cases: whether it is true there, and whether it is predicted.
    cases: dict[str, list[tuple[bool, bool]]] = collections.defaultdict(list)
    names = {} if task.kind == "tag" else {key(label): label for label in task.labels}
    for item, prediction in zip(items, predictions, strict=True):
        truth, found = (_claims(task.kind, x) for x in (item.label, prediction.value))
        for claim, label in (truth | found).items():
            cases[key(label)].append((claim in truth, claim in found))
            names.setdefault(key(label), label)
    table = []
    for name in filter(cases.__contains__, sorted(names) if task.kind == "tag" else names):
        true, predicted = np.array(cases[name], int).T
        *scores, _ = precision_recall_fscore_support(
            true, predicted, average="binary", zero_division=0
        )
        figures = dict(zip(("precision", "recall", "f1"), map(float, scores), strict=True))
        table.append({"label": names[name], **figures, "support": int(true.sum())})
    return table


def _claims(kind: str, value: Any) -> dict[Any, Any]:
    """What a label or a prediction says of its row, each with its class."""
    if kind == "tag":
        return {tuple(span): span[2] for span in value}
    return {key(label): label for label in (value if kind == "multilabel" else [value])}


def _correlation(both: np.ndarray) -> float:
    """Of [2, items]. It is 0 where one of them does not vary."""
    return float(np.corrcoef(both)[0, 1]) if np.ptp(both, axis=1).all() else 0.0
