"""Trains a model to mark spans of a text by tagging each word.

All of a word's tokens learn its tag. The prediction comes from the last, which has seen the whole
word.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from gpt2_jax.config.keys import Config
from gpt2_jax.data import rows, templates
from gpt2_jax.data.corpus import Corpus
from gpt2_jax.data.labelled import conll, encoding, words
from gpt2_jax.data.labelled.items import Item, Span, is_empty, key, listed, value
from gpt2_jax.data.labelled.reading import filled
from gpt2_jax.data.labelled.splits import Labelled, Words
from gpt2_jax.data.notices import notice
from gpt2_jax.data.readers.source import OpenFile, Reader
from gpt2_jax.data.readers.table import READERS
from gpt2_jax.data.rows import BadRow, Cells, Row
from gpt2_jax.tasks.classes import WithClasses, in_order, inverse_frequencies
from gpt2_jax.tasks.head_kind import ClassRow, ItemResults, Prediction, aims
from gpt2_jax.tasks.head_loss import TRUTH, HeadLoss, Predicted, softmax
from gpt2_jax.tasks.objective import Labels, Sequences
from gpt2_jax.weights.task import TaskRecord, Value

LOOKAHEAD = 4  # tokens
_OFFSET = re.compile(r"-?[0-9]{1,18}")
_WORDS, _TAGS = ("tokens", "words"), ("tags", "ner_tags")
_CONLL = re.compile(r"\.conll(\.\w+)?$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class TagLoss(HeadLoss):
    """The loss is the cross-entropy of the right tag at each token of a word."""

    def encode(self, split: Labelled, index: int, training: bool) -> Sequences:
        assert isinstance(split, Words)
        ids, (item, _, _, own) = split.sequence(index), split.windows[index]
        tags = np.full(len(ids), -1)
        if split.items[item].label is not None:
            tags[_own_part(split, index)] = split.tags(item)[own.start : own.stop]
        weights = np.take(self.class_weights, tags) if self.class_weights else 1.0
        return (self.sequence(ids, np.maximum(tags, 0), (tags >= 0) * weights),)

    def head_losses(self, outputs: jax.Array, labels: Labels) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, labels[TRUTH])

    def decode(self, split: Labelled, item: int, predicted: Predicted) -> Prediction:
        assert isinstance(split, Words)
        windows = zip(split.examples_of(item), predicted, strict=True)
        outputs = np.concatenate([found[_own_part(split, index)] for index, (found,) in windows])
        (extents, word_of), names = split.words(item), [str(name) for name in split.task.labels]
        last = {word: token for token, word in enumerate(word_of.tolist()) if word >= 0}
        logits = outputs[list(last.values())]
        path = _likeliest(logits, names)
        spans = words.to_spans(extents, [names[i] for i in path])
        # A span's probability is the mean probability of its words' tags.
        sure, starts = (
            softmax(logits)[range(len(path)), path],
            np.array(extents).reshape(-1, 2)[:, 0],
        )
        inside = (slice(*np.searchsorted(starts, span[:2])) for span in spans)
        return Prediction(spans, np.array([sure[own].mean() for own in inside]))


class Tag(WithClasses):
    """The task `tag` marks labelled spans, with the outputs B-x and I-x for each label x, and O."""

    aims, metric, loss_type, split_type = aims(most_epochs=5), "span_f1", TagLoss, Words
    label_names, has_label_probabilities = ("spans", "label"), False

    def file_rows(self, source: OpenFile, reader: Reader) -> Iterator[Row]:
        may_be = reader in (READERS["text"], READERS["tsv"])
        if may_be and conll.recognises(source, lax=bool(_CONLL.search(source.name))):
            return conll.read(source)
        return super().file_rows(source, reader)

    def needs_template(self, cells: Cells) -> bool:
        return _listed_words(cells) is None

    def items(
        self, task: TaskRecord, template: str, labelled: bool, cells: Cells, where: str
    ) -> list[Item]:
        if not template:
            return [_from_words(task, labelled, cells, where)]
        return super().items(task, template, labelled, cells, where)

    def unlabelled(self, template: str, cells: Cells, where: str) -> Item:
        return filled(template, cells, where, exact=_tagged_field(template))

    def label(self, cell: Any, item: Item) -> tuple[Span, ...]:
        return _spans(cell, item.own_text, item.where)

    def classes(self, item: Item) -> Sequence[Value]:
        return [span.label for span in item.label]

    def claims(self, value: Sequence[Span]) -> dict[tuple[object, ...], Value]:
        return {tuple(span): span[2] for span in value}

    def outputs(self, labels: list[Value], corpus: Corpus) -> tuple[Value, ...]:
        return words.tag_names(list(map(str, in_order(labels))))

    def labels(self, outputs: Sequence[Value]) -> Sequence[Value]:
        return words.span_labels(outputs)

    def assumed(self, config: Config) -> TaskRecord:
        task, lookahead = super().assumed(config), LOOKAHEAD * config.task.lookahead
        return dataclasses.replace(task, labels=words.tag_names("x"), lookahead=lookahead)

    def learned(
        self,
        task: TaskRecord,
        train: list[Item],
        held: list[Item],
        corpus: Corpus,
        known: TaskRecord | None,
    ) -> TaskRecord:
        task = super().learned(task, train, held, corpus, known)
        _announce_widened(train)
        return task

    def balanced(self, split: Labelled) -> np.ndarray:
        assert isinstance(split, Words)
        tags = np.concatenate([split.tags(item) for item in range(len(split.items))])
        return inverse_frequencies(np.bincount(tags[tags >= 0], minlength=len(split.outputs)))

    def metrics(self, task: TaskRecord, results: ItemResults) -> dict[str, float]:
        pairs = [(item.label, found.value) for item, found in results]
        right = sum(len(set(truth) & set(found)) for truth, found in pairs)
        return {"span_f1": 2 * right / max(1, sum(len(a) + len(b) for a, b in pairs))}

    def by_class(self, task: TaskRecord, results: ItemResults) -> list[ClassRow]:
        return sorted(super().by_class(task, results), key=lambda row: row["label"])

    def value(self, item: Item, found: Prediction) -> list[dict[str, object]]:
        return [x._asdict() | {"text": item.own_text[x.start : x.end]} for x in found.value]


@functools.lru_cache(16)
def _tagged_field(template: str) -> str:
    fields = templates.parse(template).fields
    return rows.first_of(dict.fromkeys(fields), ["text"]) or fields[-1]


def _listed_words(cells: Cells) -> list[Any] | None:
    return listed(cells.get(rows.first_of(cells, _WORDS)))


def _from_words(task: TaskRecord, needed: bool, cells: Cells, where: str) -> Item:
    """Returns the item for a row that has a list of words and, if labelled, a list of tags."""
    given = _listed_words(cells)
    named = rows.first_of(cells, [task.label_column, *_TAGS])
    tags = listed(cells.get(named)) if needed else None
    if given is None or (needed if tags is None else len(tags) != len(given)):
        raise BadRow(f"{where} needs lists of one length as 'tokens' and 'tags'. Correct it.")
    if tags and not all(type(tag) is str for tag in tags):
        raise BadRow(f"{where} has numbers as tags. Give their names, such as O and B-person.")
    text, spans = words.joined([rows.text(word, where) for word in given], tags)
    label = None if spans is None else _spans(list(map(list, spans)), text, where)
    template = task.template or "{text}"
    row = {**cells, _tagged_field(template): text}
    return filled(template, row, where, _tagged_field(template))._replace(label=label, cells=cells)


def _spans(cell: Any, text: str, where: str) -> tuple[Span, ...]:
    """Returns a cell's spans, sorted. Each is given as {start, end, label} or a list of those."""
    found = [] if is_empty(cell) else listed(cell)
    read = sorted({_span(one, text, where) for one in ([cell] if found is None else found)})
    for first, second in zip(read, read[1:], strict=False):
        if second.start < first.end:
            raise BadRow(
                f"{where}: the spans {first.start}-{first.end} and {second.start}-{second.end} "
                "overlap, and a word takes only one tag. Keep one of them."
            )
    return tuple(read)


def _span(cell: Any, text: str, where: str) -> Span:
    parts = rows.plain([cell.get(n) for n in Span._fields] if isinstance(cell, Mapping) else cell)
    places = [key(x) for x in parts[:2]] if isinstance(parts, list) and len(parts) == 3 else [""]
    if not all(map(_OFFSET.fullmatch, places)):
        raise BadRow(
            f"{where}: cannot read the span {str(cell)[:60]}. Write it like "
            '{"start": 0, "end": 5, "label": "person"}.'
        )
    start, end = map(int, places)
    inside = text[start:end]
    if not 0 <= start < end <= len(text) or not inside.strip():
        raise BadRow(
            f"{where}: the span {start}-{end} marks nothing in a text of {len(text):,} characters. "
            "Count characters from 0, and end after the last."
        )
    start += len(inside) - len(inside.lstrip())
    return Span(start, start + len(inside.strip()), key(value(parts[2], where)))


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


def _own_part(split: Words, index: int) -> slice:
    """Returns the slice of a window's sequence that it tags, rather than a neighbouring window."""
    _, start, _, own = split.windows[index]
    return slice(own.start - start + len(split.prefix), own.stop - start + len(split.prefix))


def _likeliest(logits: np.ndarray, names: list[str]) -> list[int]:
    """Returns the best tags for logits [words, tags] by Viterbi. I-x follows only B-x or I-x."""
    parsed = [words.parse(name) for name in names]
    inner = [
        (i, names.index(f"B-{x}"))
        for i, (p, x) in enumerate(parsed)
        if p == "I" and f"B-{x}" in names
    ]
    inside, begins = np.array(inner, int).reshape(-1, 2).T
    scores, before = np.zeros(len(names)), np.zeros(logits.shape, int)
    for word, own in enumerate(logits):
        before[word] = scores.argmax()
        before[word, inside] = np.where(scores[inside] > scores[begins], inside, begins)
        scores = scores[before[word]] + own
        if not word:
            scores[inside] = -np.inf
    path = [int(scores.argmax())] if len(logits) else []
    for pointers in before[:0:-1]:
        path.append(int(pointers[path[-1]]))
    return path[::-1]


KIND = Tag()
