"""Finds fields in rows of any file format, and reads their cells as text."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gpt2_jax.errors import UserError

MAX_ROW = 1 << 26  # characters
MISSING = object()

# A row's cells by column. A cell is any value that JSON or Arrow can hold.
Cells = Mapping[str, Any]
# Where a row is, such as "poems.csv, line 7", and its cells.
Row = tuple[str, Cells]

_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRow(UserError):
    """Reports a fault in one row, which `data.skip_bad_rows` can skip."""


class BadUnicode(BadRow):
    """Reports invalid Unicode in a row, which `data.encoding_errors=replace` can repair."""


class Unreadable(dict[str, Any]):
    """Stands in for the cells of a bad row, so that the reader can go on."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class UnderHeader(dict[str, Any]):
    """Holds cells named by a header row, which may in fact have been a row of data."""

    header: str  # where that row is


class Number(str):
    """Holds a JSON number as a string, so that it keeps its spelling when used as text."""

    __slots__ = ()


def matching(names: Iterable[str], wanted: str) -> list[str]:
    """Returns the names equal to `wanted`, or else those equal but for case and outer spaces."""
    names = list(names)
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().casefold() == wanted.strip().casefold()]


def first_of(cells: Cells, names: Iterable[str]) -> str:
    """Returns the row's spelling of the first of `names` that it has, or ""."""
    return next((found[0] for name in names if len(found := matching(cells, name)) == 1), "")


def find(cells: Cells, name: str) -> Any:
    """Returns the cell at a column name or a dotted path, or MISSING.

    A row that only wraps another, as {"tweet": {...}} does, is looked into.
    """
    if name in cells:
        return cells[name]
    if found := first_of(cells, [name]):
        return cells[found]
    for dot in re.finditer(r"\.", name):
        if head := first_of(cells, [name[: dot.start()]]):
            return _inside(cells[head], name[dot.end() :])
    if len(cells) == 1 and isinstance(inner := next(iter(cells.values())), dict):
        return find(inner, name)
    return MISSING


def _inside(value: Any, path: str) -> Any:
    if isinstance(value, list):
        index, _, rest = path.partition(".")
        if not re.fullmatch(r"-?[0-9]{1,9}", index) or not -len(value) <= int(index) < len(value):
            return MISSING
        return _inside(value[int(index)], rest) if rest else value[int(index)]
    if isinstance(value, dict):
        return find(value, path)
    return None if value is None else MISSING


def cell(cells: Cells, name: str, where: str, key: str = "data.column") -> Any:
    """Returns the cell as `find` does, or raises BadRow. `key` is the setting that named it."""
    if (value := find(cells, name)) is not MISSING:
        return value
    if (count := len(matching(cells, name))) > 1:
        raise BadRow(f"{where} has {count} columns called {name!r}. Rename all but one.")
    raise BadRow(
        f"{getattr(cells, 'header', where)} has no column {name!r}. Add it, or set {key} to "
        f"{'use' if key == 'data.template' else 'one of'}: {offered(cells)}"
    )


def offered(cells: Cells) -> str:
    """Returns a list of the row's fields, to end an error message with."""
    listed = ", ".join(repr(name[:40]) for name in list(leaves(cells))[:30]) or "(it has none)"
    hint = " If that row is no header, name the columns with data.columns, such as text,label."
    return f"{listed}." + hint * isinstance(cells, UnderHeader)


def leaves(cells: Cells, depth: int = 4) -> dict[str, Any]:
    """Returns the cells keyed by their dotted paths, flattening up to `depth` nested objects."""
    found: dict[str, Any] = {}
    for name, value in cells.items():
        if isinstance(value, dict) and depth:
            found |= {f"{name}.{path}": leaf for path, leaf in leaves(value, depth - 1).items()}
        elif name.strip():
            found[name] = value
    return found


def text(value: Any, where: str) -> str:
    """Returns a cell as text, with every line end as \\n."""
    if isinstance(value, list) and is_rich_text(value):
        return "".join(text(p["text"] if isinstance(p, dict) else p, where) for p in value)
    if isinstance(value, list | dict | bool):
        raise BadRow(
            f"{where} holds {str(value)[:60]} where a text belongs. Correct it, or set "
            "data.column to another column."
        )
    try:
        found = value.decode() if isinstance(value, bytes) else "" if value is None else str(value)
        found.encode()
    except UnicodeError as error:
        raise BadUnicode(
            f"{where} is not valid Unicode ({error.args[-1]}). Correct it, or set "
            "data.encoding_errors=replace."
        ) from None
    return found.replace("\r\n", "\n").replace("\r", "\n") if "\r" in found else found


def is_rich_text(value: Sequence[Any]) -> bool:
    """Returns whether a list is one text in typed pieces, as OpenAI and Telegram write it."""
    typed = [piece for piece in value if not isinstance(piece, str)]
    return bool(typed) and all(
        isinstance(piece, dict) and "type" in piece and isinstance(piece.get("text"), str)
        for piece in typed
    )


def mended(value: Any) -> Any:
    """Returns the value with U+FFFD in place of whatever is not valid Unicode."""
    return _each_leaf(value, _valid)


def plain(value: Any) -> Any:
    """Returns the value converted to the types that JSON can hold."""

    def leaf(item: Any) -> Any:
        if isinstance(item, Number):
            item = int(item) if re.fullmatch(r"-?\d{1,4000}", item) else float(item)
        if isinstance(item, float) and not math.isfinite(item):
            return None
        if item is None or isinstance(item, int | float):
            return item
        return _valid(item if isinstance(item, bytes) else str(item))

    return _each_leaf(value, leaf)


def _valid(item: Any) -> Any:
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    return _SURROGATE.sub("\ufffd", item) if type(item) is str else item


def _each_leaf(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {_valid(name): _each_leaf(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_leaf(item, change) for item in value]
    return change(value)
