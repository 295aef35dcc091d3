"""Recognises a column of token ids, with optional `attention_mask` and `labels` columns.

These follow the conventions of transformers.
"""

import itertools
import json
import re
from typing import Any

import numpy as np

from gpt2_jax.data import rows
from gpt2_jax.data.layouts import column
from gpt2_jax.data.layouts.base import FirstRows, Layout, Question
from gpt2_jax.data.parts import DOCUMENT_START, LEARNED, Part, Then
from gpt2_jax.data.readers import token_files
from gpt2_jax.data.rows import BadRow, Cells, Number
from gpt2_jax.errors import UserError

_NAMES = ("input_ids", "token_ids", "tokens", "ids")
_SPELLED = re.compile(r"\[\d+(, ?\d+)*\]")  # in a CSV file
_IGNORED = -100


def recognise(sample: FirstRows) -> Layout | None:
    first, tokenizer = sample.cells, sample.tokenizer
    name = column.chosen(sample, list(first), usual=("text", "messages", *_NAMES))
    if not name or not _is_ids(rows.find(first, name), bool(rows.matching(_NAMES, name))):
        return None
    # Labels of -100 outside the padding mark a prompt.
    labels = _beside(first, "labels", name, sample.where)
    masked = labels is not None and bool((labels == _IGNORED).any())

    def parts(cells: Cells, where: str) -> list[Part]:
        if tokenizer is None:
            raise UserError(f"{where} holds ids. To learn a vocabulary, give the text instead.")
        ids = _beside(cells, name, name, where)
        if ids is None or not ids.size:
            return []
        if not masked:
            return list(token_files.documents([(where, ids)], tokenizer))
        token_files.check_ids(ids, where, tokenizer)
        if (own := _beside(cells, "labels", name, where)) is None:
            raise BadRow(f"{where} lacks a label for each id, which the first row has. Add them.")
        size = len(ids) - int(ids[-1] == tokenizer.eot_id)
        return _masked(ids[:size], own[:size] != _IGNORED)

    def question(cells: Cells, where: str) -> Question:
        raise UserError(f"{where} holds ids, which make no prompt. Give the text instead.")

    announced = f"{name!r} as token ids" + ", learned where 'labels' is not -100" * masked
    return Layout((name, "attention_mask", "labels"), parts, question, announced)


def _is_ids(value: Any, named_so: bool) -> bool:
    if isinstance(value, str):
        return named_so and bool(_SPELLED.fullmatch(value))
    return isinstance(value, list) and bool(value) and all(type(v) in (int, Number) for v in value)


def _array(value: Any, where: str) -> np.ndarray:
    try:
        items = json.loads(value) if type(value) is str else value
        if not {int, Number}.issuperset(map(type, items)):
            raise TypeError(value)
        return np.array(list(map(int, items)), np.int64)
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise BadRow(f"{where} holds {str(value)[:60]} where ids belong. Correct it.") from None


def _beside(cells: Cells, name: str, ids_name: str, where: str) -> np.ndarray | None:
    """Returns a field that has one number per id, without padding, or None if it is not one."""
    ids, value = rows.cell(cells, ids_name, where), rows.find(cells, name)
    is_list = isinstance(value, list) or isinstance(value, str) and value.startswith("[")
    if ids in (None, "") or not is_list and name != ids_name:
        return None
    array = _array(value, where)
    if name != ids_name and len(array) != len(_array(ids, where)):
        return None
    if attended := cells.get("attention_mask"):
        if len(kept := _array(attended, where)) != len(array):
            raise BadRow(f"{where} has an attention_mask of another length. Correct it.")
        return array[kept != 0]
    return array


def _masked(ids: np.ndarray, learned: np.ndarray) -> list[Part]:
    learned[:1] = False  # the first token has no context to be predicted from
    if not learned.any():
        return []
    edges = [0, *np.flatnonzero(np.diff(learned)) + 1, len(ids)]
    runs = [
        Part(ids[a:b], Then.NEXT, LEARNED * int(learned[a])) for a, b in itertools.pairwise(edges)
    ]
    runs = runs if runs[-1].flags else runs[:-1]
    return [runs[0]._replace(flags=DOCUMENT_START), *runs[1:-1], runs[-1]._replace(then=Then.END)]
