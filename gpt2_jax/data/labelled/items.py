"""A labelled row, and reading its cells as labels."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpt2_jax.data import rows
from gpt2_jax.data.dialogue import Turn
from gpt2_jax.data.rows import BadRow, Cells
from gpt2_jax.weights.task import Value

_WHOLE = re.compile(r"-?\d{1,18}\.0*")
_OFFSET = re.compile(r"-?[0-9]{1,18}")
_MAX_LITERAL = 1 << 22  # characters


class Span(NamedTuple):
    """`text[start:end]`, by characters."""

    start: int
    end: int
    label: str


class Item(NamedTuple):
    text: str
    # By the task: a Value, a tuple of them, a float, a tuple of Spans, or a candidate's index.
    label: Any = None
    candidates: tuple[str, ...] = ()
    turns: tuple[Turn, ...] = ()  # the context, where it is a dialogue
    where: str = ""
    cells: Cells = {}  # the row as it was read
    own: slice = slice(None)  # the user's text among a template's words; spans count in it

    @property
    def own_text(self) -> str:
        return self.text[self.own]


def key(label: Value) -> str:
    """Equal for one label however a file spells it: 1, 1.0 and "1", or true and "True"."""
    text = unicodedata.normalize("NFC", str(label).strip())
    if text.lower() in ("true", "false"):
        return text.lower()
    return text.partition(".")[0] if _WHOLE.fullmatch(text) else text


def classes_of(item: Item, kind: str) -> Sequence[Value]:
    if kind == "tag":
        return [span.label for span in item.label]
    return {"classify": [item.label], "multilabel": item.label}.get(kind, ())


def quoted(labels: Sequence[Value]) -> str:
    """Returns the first few labels as a message lists them."""
    shown = ", ".join(repr(x[:40] if isinstance(x, str) else x) for x in labels[:12])
    return shown + ", ..." * (len(labels) > 12)


def is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell is rows.MISSING or cell != cell


def label(kind: str, cell: Any, text: str, candidates: tuple[str, ...], where: str) -> Any:
    """An item's, from its cell."""
    if kind == "tag":
        return spans(cell, text, where)
    if kind == "choose":
        return choice(cell, candidates, where)
    return {"classify": value, "multilabel": values, "regress": number}[kind](cell, where)


def value(cell: Any, where: str) -> Value:
    if isinstance(cell, list | dict):
        raise BadRow(
            f"{where} has {str(cell)[:60]} where one label belongs. For several labels in a row, "
            "set task.kind=multilabel."
        )
    if is_empty(cell) or (plain := rows.plain(cell)) is None:
        raise BadRow(f"{where} has an empty label. Fill it in.")
    return plain.strip() if isinstance(plain, str) else plain


def listed(cell: Any) -> list[Any] | None:
    """The list in a cell. A CSV file holds one spelled out, as JSON or as pandas writes it."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and len(cell) < _MAX_LITERAL:
        for parse in (json.loads, ast.literal_eval):  # only literals are read, and nothing runs
            try:
                return listed(list(parse(cell.strip())))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell if isinstance(cell, list) else None


def values(cell: Any, where: str) -> tuple[Value, ...]:
    """A list, or labels parted by commas, semicolons or bars. An empty cell has none."""
    if (found := listed(cell)) is None:
        found = re.split("[,;|]", cell) if type(cell) is str else [cell]
    labels = (value(one, where) for one in found if not is_empty(one))
    return tuple({key(label): label for label in labels}.values())


def number(cell: Any, where: str) -> float:
    try:
        if math.isfinite(found := float(cell)) and abs(found) < 1e150:
            return found
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(
        f"{where} has the target {str(cell or '')[:40]!r}, which is no number. Write it like "
        "3.5, or for classes set task.kind=classify."
    )


def spans(cell: Any, text: str, where: str) -> tuple[Span, ...]:
    """Each is {start, end, label}, or those three in a list."""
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


def choice(cell: Any, candidates: tuple[str, ...], where: str) -> int:
    """The right candidate, named by its text or by its index from 0."""
    name = key(value(cell, where))
    by_text = [i for i, text in enumerate(candidates) if key(text) == name]
    by_index = [i for i in range(len(candidates)) if str(i) == name]
    if not (found := by_text or by_index) or (by_text and by_index and by_text != by_index):
        if found and type(cell) is not str:
            return by_index[0]
        fault = "may be a candidate or an index" if found else "names no candidate"
        raise BadRow(
            f"{where}: the label {name[:40]!r} {fault}. Give the right one's index, from 0 to "
            f"{len(candidates) - 1}, as a number, or its text."
        )
    return found[0]
