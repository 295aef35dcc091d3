"""JSON and JSON Lines. Tools use either extension for either, so the content decides."""

import json
from collections.abc import Iterator
from typing import Any

from gpt2_jax.data.files import Text
from gpt2_jax.data.parts import Options
from gpt2_jax.data.rows import MAX_ROW, Row, matching
from gpt2_jax.errors import UserError, notice

MAX_JSON = 1 << 28  # characters; a JSON file is parsed whole

# Numbers stay as they are spelled.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_HELD_OUT = ("valid", "validation", "dev", "test")


def read(source: Text, options: Options, named_lines: bool) -> Iterator[Row]:
    by_lines = _has_a_row_a_line(source, named_lines)
    source.rewind()
    if by_lines:
        lines = enumerate(source.lines(MAX_ROW), 1)
        values = ((f"line {n}", _parse(line, source, n)) for n, line in lines if line.strip())
    else:
        values = ((f"row {n}", row) for n, row in enumerate(_whole(source, options), 1))
    for place, value in values:
        where = f"{source.file}, {place}"
        if isinstance(value, dict):
            if value:
                yield where, value
        elif value is not None:
            yield where, {options.column or "text": value}


def _has_a_row_a_line(source: Text, named_lines: bool) -> bool:
    def next_line() -> str:
        while (line := source.read(MAX_ROW, line=True)).isspace():
            pass
        return line.strip()

    first, second = next_line(), next_line()
    if named_lines:
        return first != "{" and (first[:1] != "[" or first[-1] == "]" and bool(second))
    try:
        return not first or bool(second) and _DECODER.decode(first) is not None
    except (ValueError, RecursionError):
        return False


def _parse(text: str, source: Text, line: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        raise UserError(
            f"{source.file}, line {line + error.lineno - 1} is not valid JSON: {error.msg}, at "
            f"character {error.colno}. Correct it there."
        ) from None
    except RecursionError:
        raise UserError(f"{source.file}, line {line} is nested too deeply. Flatten it.") from None


def _whole(source: Text, options: Options) -> list[Any]:
    text = source.read(MAX_JSON + 2)
    if len(text) > MAX_JSON:
        raise UserError(
            f"{source.file} is longer than {MAX_JSON:,} characters, the limit for JSON. Write it "
            "as JSON Lines, which has none."
        )
    value = _parse(text, source, 1)
    if isinstance(value, dict):
        return _rows_inside(value, options, source)
    return value if isinstance(value, list) else [value]


def _rows_inside(value: dict[str, Any], options: Options, source: Text) -> list[Any]:
    """The rows of an object that holds splits or columns, wraps its rows, or is itself a row."""
    if isinstance(value.get("train"), list):
        held_out = [name for name in _HELD_OUT if isinstance(value.get(name), list)]
        name = held_out[0] if options.held_out and held_out else "train"
        notice(f"{source.file}: reading its {name!r} part.")
        return value[name]
    if "messages" in value or "utterances" in value:
        return [value]
    tables = [item for item in value.values() if isinstance(item, list)]
    of_rows = [table for table in tables if table and isinstance(table[0], dict)]
    wanted = matching(value, options.column or "text")
    if wanted and not isinstance(value[wanted[0]], list | dict):
        return [value]
    if len(of_rows) == 1 and not wanted:
        return of_rows[0]
    if not all(isinstance(item, list | dict) for item in value.values()):
        return [value]
    by_index = {k: dict(enumerate(v)) if isinstance(v, list) else v for k, v in value.items()}
    if not wanted and all(
        matching(map(str, v), options.column or "text") for v in by_index.values()
    ):
        return list(value.values())  # rows by their ids
    indices = dict.fromkeys(index for column in by_index.values() for index in column)
    if len(indices) * len(by_index) > 2 * sum(map(len, by_index.values())):
        return [value]  # too uneven to be the columns of one table
    return [{name: column.get(index) for name, column in by_index.items()} for index in indices]
