"""Finds the rows in a JSON value that is not simply a list of objects."""

import itertools
from collections.abc import Iterator
from typing import Any

from gpt2_jax.data import dialogue, nested, templates
from gpt2_jax.data.notices import notice
from gpt2_jax.data.readers.source import OpenFile
from gpt2_jax.data.rows import Cells, Number, Unreadable, first_of, matching

_HELD_OUT = ("valid", "validation", "dev", "test")
_MESSAGE_FIELDS = {"role", "content", "from", "value", "weight", "name"}
_USUAL_FIELDS = ("text", "instruction", "prompt", "question", "messages", "conversations")


def named(value: Any, where: str, source: OpenFile) -> Cells:
    """Returns named cells for a row that is not an object: a text, dialogue, ids or cell list."""
    options = source.options
    is_cells = isinstance(value, list) and not any(isinstance(item, dict) for item in value)
    if options.names:
        cells = value if isinstance(value, list) and (is_cells or options.names[1:]) else [value]
        if len(cells) == len(options.names):
            return dict(zip(options.names, cells, strict=True))
        return Unreadable(
            f"{where} has {len(cells)} cells and data.columns names {len(options.names)}. Give "
            "one name for each."
        )
    if is_cells and not _is_ids(value):
        if len(value) > 1:
            return Unreadable(
                f"{where} is a list of {len(value)} cells. Name them with data.columns, such as "
                "text,label."
            )
        value = value[0] if value else None
    if options.column:
        notice(f"{source.name} has rows without fields, so data.column does not apply to them.")
    return {options.column or "text": value}


def rows_of_list(items: Iterator[Any], source: OpenFile) -> Iterator[Any]:
    """Returns a list's items as rows, or as one dialogue if they are bare messages."""
    first = list(itertools.islice(items, 1))
    is_talk = dialogue.is_messages(first) and first[0].keys() <= _MESSAGE_FIELDS
    if is_talk and not templates.named_fields(source.options):
        return iter([{"messages": [*first, *items]}])
    return itertools.chain(first, items)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(v) is Number for v in value)


def rows_inside(value: Any, source: OpenFile) -> list[Any]:
    """Returns the rows of an object that holds splits or columns, wraps rows, or is one row."""
    options = source.options
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if isinstance(value.get("train"), list):
        held_out = [name for name in _HELD_OUT if isinstance(value.get(name), list)]
        name = held_out[0] if options.held_out and held_out else "train"
        notice(f"{source.name}: reading its {name!r} part.")
        return value[name]
    asked = templates.named_fields(options)
    if (found := _rows_within(value, asked, source.name)) is not None:
        return found
    column = asked[0] if asked else "text"
    is_talk = "messages" in value and not _are_columns(value)
    if is_talk or "utterances" in value:
        return [value]
    of_rows = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    wanted = matching(value, column)
    if wanted and not isinstance(value[wanted[0]], list | dict):
        return [value]
    if len(of_rows) == 1 and not wanted:
        return of_rows[0]
    if not all(isinstance(item, list | dict) for item in value.values()):
        return [value]
    by_index = {k: dict(enumerate(v)) if isinstance(v, list) else v for k, v in value.items()}
    if not wanted and all(matching(map(str, v), column) for v in by_index.values()):
        return list(value.values())  # rows by their ids
    indices = dict.fromkeys(index for cells in by_index.values() for index in cells)
    if len(indices) * len(by_index) > 2 * sum(map(len, by_index.values())):
        return [value]  # too uneven to be the columns of one table
    return [{name: cells.get(index) for name, cells in by_index.items()} for index in indices]


def _are_columns(value: dict[str, Any]) -> bool:
    """Returns whether `messages` is a column, with a dialogue for each row."""
    cells = value["messages"]
    cells = list(cells.values()) if isinstance(cells, dict) else cells
    return isinstance(cells, list) and any(map(dialogue.is_messages, cells))


def _rows_within(value: dict[str, Any], asked: list[str], file: str) -> list[Any] | None:
    items, fields = list(value.values()), asked or _USUAL_FIELDS
    if isinstance(data := value.get("data"), list):  # pandas' "split" and "table"
        if isinstance(names := value.get("columns"), list):
            return [_under(names, row, f"{file}, row {n}") for n, row in enumerate(data, 1)]
        if value.keys() == {"name", "index", "data"}:
            return data
        if isinstance(value.get("schema"), dict) and value["schema"].get("primaryKey") == ["index"]:
            rows = (row if isinstance(row, dict) else {"text": row} for row in data)
            return [{k: v for k, v in row.items() if k != "index" or k in asked} for row in rows]
    if any(map(dialogue.is_messages, items)) or _is_ids(value.get("input_ids")):
        return [value]
    if first_of(value, [name for name in fields if name != "messages"]):
        return None
    if all(isinstance(v, dict) and first_of(v, fields) for v in items):
        return items  # rows by their ids
    # pandas' orient="index". With "columns", numeric outer keys come with numeric inner keys.
    if all(map(str.isdecimal, value)) and not any(isinstance(item, list) for item in items):
        return None if _by_numbers(items) else items
    # The layouts find rows that lie deeper, or in one of several lists.
    tables = nested.tables(value)
    near = [rows for path, rows in tables.items() if len(path) == 1]
    if len(near) == 1 and first_of(near[0][0], fields):
        return None
    is_path = any("." in name and first_of(value, [name.split(".")[0]]) for name in asked)
    is_deep = any(first_of(rows[0], fields) for rows in tables.values())
    return [value] if (is_path or is_deep) and tables and not _by_numbers(items) else None


def _by_numbers(items: list[Any]) -> bool:
    """Returns whether these are pandas' columns, each mapping row numbers to cells."""
    return all(isinstance(item, dict) and all(map(str.isdecimal, item)) for item in items)


def _under(names: list[Any], cells: Any, where: str) -> Cells:
    if isinstance(cells, list) and len(cells) == len(names):
        return dict(zip(map(str, names), cells, strict=True))
    if isinstance(cells, dict):
        return cells
    return Unreadable(f'{where} does not have a cell for each of the "columns". Correct it.')
