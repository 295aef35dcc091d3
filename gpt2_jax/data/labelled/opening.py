"""Opens labelled data for a run: its labels, their checks, and the held-out part."""

import collections
import dataclasses
import hashlib
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from gpt2_jax.config.keys import Config, DataConfig
from gpt2_jax.data import holdout
from gpt2_jax.data.corpus import Corpus
from gpt2_jax.data.dataset import Dataset, check_paths, corpora_of
from gpt2_jax.data.labelled import encoding, reading, splits, words
from gpt2_jax.data.labelled.items import Item, classes_of, key, quoted
from gpt2_jax.data.mixture import each_source
from gpt2_jax.data.notices import notice
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import Tokenizer
from gpt2_jax.weights.formats.huggingface_heads import padding
from gpt2_jax.weights.source import Source
from gpt2_jax.weights.task import HEADS, Task, Value

LOOKAHEAD = 4  # tokens
MOST_LABELS = 10_000
_INTEGER = re.compile("0|-?[1-9][0-9]{0,17}")


def assumed_task(config: Config) -> Task:
    """As far as it is known without the data."""
    kind, data = config.task.kind, config.data
    labels = {"classify": (0, 1), "multilabel": (0, 1), "tag": words.tag_names("x")}.get(kind, ())
    lookahead = LOOKAHEAD if kind == "tag" and config.task.lookahead else 0
    return Task(kind, labels, 0.0, 1.0, "", data.label_column, data.columns, lookahead)


def open_labelled(config: Config, tokenizer: Tokenizer, start: Source | None) -> Dataset:
    """The outputs of the model `start` keep their meaning if they can."""
    data, task = config.data, assumed_task(config)
    if not data.train:
        raise UserError(f"task.kind={task.kind} needs rows with labels. Give them as --data.")
    check_paths(data)
    found = [corpora_of(one) for one in each_source(data)]
    corpus = found[0][0]
    others = [x for _, *own in found[: 1 if data.validation else None] for x in own]
    known = start.task if start and start.task and start.task.kind == task.kind else None
    each, template = [], ""
    for own, *_ in found:  # the first source decides the model's template
        hint = template or (known.template if known else "")
        items, used = reading.labelled_items(own, dataclasses.replace(task, template=hint))
        each.append(items)
        template = template or used
    train = [item for items in each for item in items]
    task = dataclasses.replace(task, template=template)
    if HEADS[task.kind] == "sequence" and (pad := padding(task, tokenizer)) is not None:
        task = dataclasses.replace(task, padding=pad)
    if others:
        held = [x for one in others for x in reading.labelled_items(one, task, is_first=False)[0]]
    else:
        train, held = _held_out(train, task.kind, data.validation_fraction, data.holdout)
        if data.validation_fraction and not held:
            notice(f"{corpus.name} is too small to hold out a part, so there is no validation.")
    content = [[(x.text, x.label, x.candidates) for x in part] for part in (train, held)]
    if content[0] == content[1]:
        raise UserError(
            f"data.validation ({others[0].name}) holds the same rows as data.train. Give other "
            "rows, or leave it empty to hold out a part of data.train."
        )
    task = _with_labels(task, train, held, corpus, known)
    first, second = _splits(train, held, task, tokenizer, data)
    if data.weights:
        kept = set(map(id, train))
        first = first.weighted(data.weights, [sum(id(x) in kept for x in own) for own in each])
    return Dataset(
        first,
        second,
        hashlib.sha256(
            repr((task.kind, content[0], None if others else len(held))).encode()
        ).hexdigest(),
        sum(len(own.entries) for own, *_ in found),
        len(train) + len(held) * (not others),
        None,
        examples=True,
        task=task,
    )


def _splits(
    train: list[Item], held: list[Item], task: Task, tokenizer: Tokenizer, data: DataConfig
) -> tuple[splits.Labelled, splits.Labelled | None]:
    if task.kind != "choose":
        first = splits.split_of(train, task, tokenizer, data.seq_len)
        return first, splits.split_of(held, task, tokenizer, data.seq_len) if held else None
    choices = splits.Choices(train, task, tokenizer, training=True)
    other, width = splits.Choices(held, task, tokenizer) if held else None, choices.width
    if any(len(item.candidates) > width for item in train):
        notice(f"Training compares the right candidate with the first {width - 1} others.")
    # Validation is laid out as training is.
    can_share = data.packing and (not other or other.most_sharing() >= width)
    shared = can_share and choices.gains_by_sharing()
    return (
        choices.with_width(width, shared).with_seq_len(data.seq_len),
        other and other.with_width(width, shared).with_seq_len(data.seq_len),
    )


def _held_out(
    items: list[Item], kind: str, fraction: float, way: str
) -> tuple[list[Item], list[Item]]:
    """The same share of each class. Rows of one text stay together, and training keeps some of
    every class. A row with several classes counts for its rarest."""
    classes = [{key(label) for label in classes_of(item, kind)} for item in items]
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
    """The turns of one dialogue repeat each other, so they go by its persona."""
    persona = "\n".join(turn.text for turn in item.turns if turn.speaker == "persona")
    return persona or item.text.strip() or "\n".join(item.candidates)


def _with_labels(
    task: Task, train: list[Item], held: list[Item], corpus: Corpus, known: Task | None
) -> Task:
    if task.kind == "choose":
        return task
    if task.kind == "regress":
        targets = np.array([item.label for item in train])
        if targets.min() == targets.max():
            raise UserError(
                f"Every target in {corpus.name} is {targets[0]:g}, so there is nothing to learn. "
                "Check data.label_column."
            )
        mean, scale = (known.mean, known.scale) if known else (targets.mean(), targets.std())
        return dataclasses.replace(task, mean=float(mean), scale=float(scale))
    found: dict[str, Value] = {}
    for label in (label for item in train for label in classes_of(item, task.kind)):
        found.setdefault(key(label), label)
    labels = _ordered(list(found.values()), corpus, task.kind)
    own = words.tag_names(list(map(str, labels))) if task.kind == "tag" else labels
    keeps = known and found and set(map(key, own)) <= set(map(key, known.labels))
    if known and keeps and known.lookahead == task.lookahead:
        own = known.labels
    else:
        _check_count(labels, len(train), task, corpus.name)
    names = set(map(key, words.span_labels(own) if task.kind == "tag" else own))
    for item in held:
        if new := [label for label in classes_of(item, task.kind) if key(label) not in names]:
            raise UserError(
                f"{item.where} has the label {quoted(new[:1])}, which no training row has, so it "
                f"cannot be learned. Correct it, or add such rows. Training has {quoted(labels)}."
            )
    if task.kind == "tag":
        _announce_widened(train)
    return dataclasses.replace(task, labels=own)


def _ordered(labels: list[Value], corpus: Corpus, kind: str) -> tuple[Value, ...]:
    """Numbers, then strings. A CSV file has no types, so its whole numbers count as numbers."""
    untyped = kind != "tag" and {"csv", "tsv", "text", None}.issuperset(corpus.formats() or [""])
    if untyped and all(_INTEGER.fullmatch(str(label)) for label in labels):
        labels = [int(label) for label in labels]
    return tuple(sorted(labels, key=lambda label: (isinstance(label, str), label)))


def _check_count(labels: Sequence[Value], rows: int, task: Task, name: str) -> None:
    if len(labels) < (2 if task.kind == "classify" else 1):
        has = f"only the label {quoted(labels)}" if labels else "no labels"
        raise UserError(
            f"{name} has {has}, so there is nothing to tell apart. Add rows of another class, or "
            "check data.label_column."
        )
    nearly_all = task.kind == "classify" and rows >= 50 and len(labels) > 0.8 * rows
    if nearly_all or len(labels) > MOST_LABELS:
        raise UserError(
            f"{name} has {len(labels):,} different labels in {rows:,} rows, such as "
            f"{quoted(labels[:3])}. Check data.label_column; for a number to predict, set "
            f"task.kind=regress. There may be at most {MOST_LABELS:,}."
        )
    alike = collections.defaultdict(list)
    for label in labels:
        alike[unicodedata.normalize("NFKC", key(label)).casefold().rstrip(".")].append(label)
    if close := [label for group in alike.values() if len(group) > 1 for label in group]:
        notice(f"These labels are spelled nearly alike, and count as different: {quoted(close)}.")


def _announce_widened(items: list[Item]) -> None:
    widened = []
    for item in items:
        extents = encoding.offsets_of(item, words.pieces(item.text)).tolist() if item.label else []
        starts, ends = {start for start, _ in extents}, {end for _, end in extents}
        widened += [item.where for s in item.label if s.start not in starts or s.end not in ends]
    if widened:
        notice(
            f"{len(widened):,} span(s) begin or end inside a word, and are learned with all of "
            f"it. The first is in {widened[0]}."
        )
