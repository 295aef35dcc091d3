"""What a model with a head is given, and what it predicts."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

import numpy as np
from tqdm import tqdm

from gpt2_jax import arguments, reading
from gpt2_jax.api.resident import Resident, memory_advice
from gpt2_jax.data import memory, templates
from gpt2_jax.data.labelled.items import Item
from gpt2_jax.data.labelled.reading import each_item
from gpt2_jax.data.parts import Options
from gpt2_jax.data.rows import Cells
from gpt2_jax.errors import UserError
from gpt2_jax.inference import labelling, results
from gpt2_jax.objectives.metrics import Prediction
from gpt2_jax.weights.source import Source
from gpt2_jax.weights.task import HEADS, Task

# One text, or texts, pairs, dicts, a DataFrame or an Arrow table.
Inputs = str | Iterable[object] | object


def task_of(source: Source) -> Task:
    if source.task is None:
        raise UserError(
            f"{source.name} is a language model, with no head to predict with. Use sample or "
            f"generate, or train it with task.kind set to one of: {', '.join(HEADS)}."
        )
    return source.task


def fields(template: str) -> list[str]:
    return templates.parse(template).fields if template else ["text"]


def as_rows(name: str, given: Inputs, template: str) -> list[Cells]:
    """The argument `name` as rows. A string is never a path, and a pair fills `template`."""
    given = [given] if isinstance(given, str) else given
    is_table = hasattr(given, "columns")
    listed = isinstance(given, Iterable) and not isinstance(given, bytes | Mapping | Set)
    if not (is_table or listed) or getattr(given, "ndim", 1) == 0:
        raise arguments.refusal(name, given, "a list of texts, pairs or dicts, or a table")
    if not hasattr(given, "__len__") and not is_table:
        given = list(given)  # type: ignore[call-overload]
    if hasattr(given, "__len__") and not len(given):  # type: ignore[arg-type]
        return []
    if is_table:
        return [cells for _, cells in memory.rows(given, Options())]
    items = given.to_pylist() if hasattr(given, "to_pylist") else given
    names = fields(template)
    return [_row(f"{name}[{i}]", item, names) for i, item in enumerate(items)]  # type: ignore


def _row(name: str, item: object, names: list[str]) -> Cells:
    if isinstance(item, Mapping):
        return item
    parts = list(item) if isinstance(item, list | tuple) or np.ndim(item) == 1 else [item]  # type: ignore
    if len(parts) != len(names):
        raise UserError(
            f"{name} has {len(parts)} part(s), and the model reads {', '.join(names)[:200]}. Give "
            "one for each field of its template."
        )
    texts = [arguments.text(name, part) for part in parts]
    return dict(zip(names if names[1:] else ["text"], texts, strict=True))


def read(
    source: Source, data: object, how: Mapping[str, object], labels_needed: bool = False
) -> Iterator[Item]:
    """The items of a path or of rows, read by the options `how`."""
    task = task_of(source)
    return each_item(data, task, reading.data_config(how, task.kind), labels_needed)


def predicted(resident: Resident, items: Iterable[Item]) -> Iterator[results.Result]:
    """The weights are loaded when the first rows have been read."""
    task, tokenizer = task_of(resident.source), resident.source.tokenizer()

    def predict(some: Sequence[Item]) -> list[Prediction]:
        with memory_advice():
            setup, weights = resident.setup("float32"), resident.weights()
            return labelling.predictions(setup, weights, tokenizer, task, some)

    return results.in_order(predict, items)


def for_inputs(resident: Resident, name: str, given: Inputs) -> Iterator[results.Result]:
    """As `predicted`, for the argument `name`. Only a `pathlib.Path` names a file."""
    source = resident.source
    if isinstance(given, os.PathLike):
        return predicted(resident, read(source, arguments.path(name, given), {}))
    rows = as_rows(name, given, source.task.template if source.task else "")
    return predicted(resident, read(source, rows, {}) if rows else [])


def with_progress(found: Iterator[results.Result]) -> Iterable[results.Result]:
    return tqdm(found, "Predicting", unit=" rows", disable=None, leave=False)
