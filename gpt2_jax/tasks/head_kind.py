"""Defines what a task with a head does, from reading its rows to scoring its predictions."""

import abc
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt2_jax.config.keys import Config, DataConfig
from gpt2_jax.data.corpus import Corpus
from gpt2_jax.data.dataset import Dataset, check_paths, corpora_of
from gpt2_jax.data.labelled import reading, stratified
from gpt2_jax.data.labelled.items import Item, key
from gpt2_jax.data.labelled.splits import Labelled, Texts
from gpt2_jax.data.mixture import each_source
from gpt2_jax.data.notices import notice
from gpt2_jax.data.rows import Cells
from gpt2_jax.errors import UserError
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.tasks import kinds
from gpt2_jax.tasks.objective import Objective
from gpt2_jax.tokenizer import Tokenizer
from gpt2_jax.weights.formats.huggingface_heads import padding
from gpt2_jax.weights.source import Source
from gpt2_jax.weights.task import TaskRecord, Value


class Prediction(NamedTuple):
    """Holds a head's result for one item."""

    # By the task: a label, a list of labels, a float, a list of Spans, a candidate's index, or
    # an array with a reward for each answer.
    value: Any
    probabilities: np.ndarray | None = None  # of the labels, the candidates or the spans


ItemResults = Sequence[tuple[Item, Prediction]]
ClassRow = dict[str, Any]  # `label`, `precision`, `recall`, `f1` and `support`


def aims(most_epochs: int) -> kinds.Aims:
    """Returns what `auto` aims at for a task with a head.

    A new head needs a few hundred updates, and a metric needs more held-out rows than a loss does.
    """
    return kinds.Aims("adamw", most_epochs, 200, 1.0, held_out=0.1, validating=0.2)


class HeadKind(kinds.Kind, reading.ItemReader):
    """This is the base of the tasks with a head. Its defaults suit one result for a whole text."""

    split_type: type[Labelled] = Texts
    has_label_probabilities = False  # whether a prediction has a probability for each label
    has_several_labels = False  # whether a prediction is a list of labels

    @abc.abstractmethod
    def loss(
        self, task: TaskRecord, split: Labelled | None, lm_weight: float, balanced: bool
    ) -> Objective:
        """Returns the objective. Without a `split`, as in a plan, there are no class weights."""

    @abc.abstractmethod
    def metrics(self, task: TaskRecord, results: ItemResults) -> dict[str, float]:
        """Returns how well the predictions match their items' labels."""

    def by_class(self, task: TaskRecord, results: ItemResults) -> list[ClassRow]:
        """Returns precision, recall, F1 and support for each class that is true or predicted."""
        return []

    def classes(self, item: Item) -> Sequence[Value]:
        """Returns the classes that an item's label names."""
        return ()

    def labels(self, outputs: Sequence[Value]) -> Sequence[Value]:
        """Returns the user's own labels, from the names of the head's outputs."""
        return outputs

    def value(self, item: Item, found: Prediction) -> Any:
        """Returns a prediction as a value that JSON can hold."""
        return found.value

    def is_for(self, cells: Cells) -> bool:
        """Returns whether such a row is meant for the head of a model that also generates text."""
        return True

    def assumed(self, config: Config) -> TaskRecord:
        """Returns the task's record, as far as it is known without the data."""
        data = config.data
        return TaskRecord(config.task.kind, label_column=data.label_column, columns=data.columns)

    def learned(
        self,
        task: TaskRecord,
        train: list[Item],
        held: list[Item],
        corpus: Corpus,
        known: TaskRecord | None,
    ) -> TaskRecord:
        """Returns the record completed from the data, such as with its classes.

        `known` is the starting model's record for the same task. Its outputs are kept if they fit
        the data.
        """
        return task

    def split(
        self, items: Sequence[Item], task: TaskRecord, tokenizer: Tokenizer, seq_len: int
    ) -> Labelled:
        """Returns the items as tokenized examples that fit `seq_len`."""
        return self.split_type(items, task, tokenizer).with_seq_len(seq_len)

    def splits(
        self,
        train: list[Item],
        held: list[Item],
        task: TaskRecord,
        tokenizer: Tokenizer,
        data: DataConfig,
    ) -> tuple[Labelled, Labelled | None]:
        """Returns a run's examples for training and for validation."""
        first = self.split(train, task, tokenizer, data.seq_len)
        return first, self.split(held, task, tokenizer, data.seq_len) if held else None

    def shaped(self, config: Config, shape: ModelConfig) -> ModelConfig:
        return self.assumed(config).shaped(shape)

    def objective(self, config: Config, dataset: Dataset | None) -> Objective:
        split = dataset.train if dataset and isinstance(dataset.train, Labelled) else None
        task, given = split.task if split else self.assumed(config), config.task
        return self.loss(task, split, given.lm_weight, given.class_weights == "balanced")

    def open(self, config: Config, tokenizer: Tokenizer, start: Source | None) -> Dataset:
        data, task = config.data, self.assumed(config)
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
            items, used = reading.labelled_items(
                self, own, dataclasses.replace(task, template=hint)
            )
            each.append(items)
            template = template or used
        train = [item for items in each for item in items]
        task = dataclasses.replace(task, template=template)
        if task.declared.head == "sequence" and (pad := padding(task, tokenizer)) is not None:
            task = dataclasses.replace(task, padding=pad)
        if others:
            read = (reading.labelled_items(self, one, task, is_first=False) for one in others)
            held = [item for items, _ in read for item in items]
        else:
            classes = [set(map(key, self.classes(item))) for item in train]
            train, held = stratified.divided(train, classes, data.validation_fraction, data.holdout)
            if data.validation_fraction and not held:
                notice(f"{corpus.name} is too small to hold out a part, so there is no validation.")
        content = [[(x.text, x.label, x.candidates) for x in part] for part in (train, held)]
        if others and content[0] == content[1]:
            raise UserError(
                f"data.validation ({others[0].name}) holds the same rows as data.train. Give other "
                "rows, or leave it empty to hold out a part of data.train."
            )
        task = self.learned(task, train, held, corpus, known)
        first, second = self.splits(train, held, task, tokenizer, data)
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


def of(task: TaskRecord) -> HeadKind:
    """Returns the kind of the task that a model was trained for."""
    kind = kinds.named(task.kind)
    assert isinstance(kind, HeadKind)
    return kind
