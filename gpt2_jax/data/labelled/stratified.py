"""Splits labelled items into a training part and a held-out part, stratified by class."""

import collections

import numpy as np

from gpt2_jax.data import holdout
from gpt2_jax.data.labelled.items import Item


def divided(
    items: list[Item], classes: list[set[str]], fraction: float, way: str
) -> tuple[list[Item], list[Item]]:
    """Returns the items for training and those held out, which are the same share of each class.

    Rows of one text stay together, and training keeps some of every class. A row with several
    `classes` counts for its rarest.
    """
    counts = collections.Counter(name for own in classes for name in own)
    groups: dict[bytes, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(_group(item).encode(), []).append(index)
    members = list(groups.values())
    order = np.argsort(holdout.group_keys(groups)) if way != "end" else range(len(groups))[::-1]
    rarest = [min(own, key=lambda name: (counts[name], name), default=None) for own in classes]
    sizes, taken = collections.Counter(rarest), collections.Counter[str | None]()
    is_held, least = [False] * len(items), 1 if fraction * len(items) >= 1 else 0
    for group in (members[i] for i in order):
        stratum = rarest[group[0]]
        uses = collections.Counter(name for index in group for name in classes[index])
        wanted = min(max(round(fraction * sizes[stratum]), least), sizes[stratum] - 1)
        fits = taken[stratum] < wanted and len(group) <= max(wanted, sizes[stratum] // 3)
        if fits and all(counts[name] > count for name, count in uses.items()):
            counts.subtract(uses)
            taken[stratum] += len(group)
            for index in group:
                is_held[index] = True
    return (
        [item for item, held in zip(items, is_held, strict=True) if not held],
        [item for item, held in zip(items, is_held, strict=True) if held],
    )


def _group(item: Item) -> str:
    """Returns the key of the items that must stay on one side of the split.

    Items from one dialogue repeat each other's turns, so they are grouped by its persona.
    """
    persona = "\n".join(turn.text for turn in item.turns if turn.speaker == "persona")
    return persona or item.text.strip() or "\n".join(item.candidates)
