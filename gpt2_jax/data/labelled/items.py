"""Defines a labelled row, and reads its cells as labels."""

import ast
import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpt2_jax.data import rows
from gpt2_jax.data.dialogue import Turn
from gpt2_jax.data.rows import BadRow, Cells
from gpt2_jax.weights.task import Value

_WHOLE = re.compile(r"-?\d{1,18}\.0*")
_MAX_LITERAL = 1 << 22  # characters


class Span(NamedTuple):
    """Labels the characters `text[start:end]`."""

    start: int
    end: int
    label: str


class Item(NamedTuple):
    """Holds one input of a task, with its label and the row that it came from."""

    text: str
    # Per task: a Value, a tuple of them, a float, a tuple of Spans, or a candidate's index.
    label: Any = None
    candidates: tuple[str, ...] = ()
    turns: tuple[Turn, ...] = ()  # the context, where it is a dialogue
    where: str = ""
    cells: Cells = {}  # the row as it was read
    own: slice = slice(None)  # the user's text in the template; spans are relative to it

    @property
    def own_text(self) -> str:
        return self.text[self.own]


def key(label: Value) -> str:
    """Returns one string for all spellings of a label: 1, 1.0 and "1", or true and "True"."""
    text = unicodedata.normalize("NFC", str(label).strip())
    if text.lower() in ("true", "false"):
        return text.lower()
    return text.partition(".")[0] if _WHOLE.fullmatch(text) else text


def quoted(labels: Sequence[Value]) -> str:
    """Returns the first few labels as a message lists them."""
    shown = ", ".join(repr(x[:40] if isinstance(x, str) else x) for x in labels[:12])
    return shown + ", ..." * (len(labels) > 12)


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell is rows.MISSING or cell != cell


def value(cell: Any, where: str) -> Value:
    """Returns a cell as a single label, or raises BadRow if it is empty or holds several."""
    if isinstance(cell, list | dict):
        raise BadRow(
            f"{where} has {str(cell)[:60]} where one label belongs. For several labels in a row, "
            "set task.kind=multilabel."
        )
    if is_empty(cell) or (plain := rows.plain(cell)) is None:
        raise BadRow(f"{where} has an empty label. Fill it in.")
    return plain.strip() if isinstance(plain, str) else plain


def listed(cell: Any) -> list[Any] | None:
    """Returns the list in a cell, or None. It parses one that a CSV spells as JSON or Python."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and len(cell) < _MAX_LITERAL:
        for parse in (json.loads, ast.literal_eval):  # only literals are read, and nothing runs
            try:
                return listed(list(parse(cell.strip())))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell if isinstance(cell, list) else None
