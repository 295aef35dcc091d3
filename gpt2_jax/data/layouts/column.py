"""Recognises rows in which one field holds the text or the dialogue."""

import ast
import json
from collections.abc import Sequence
from typing import Any, NoReturn

from gpt2_jax.data import dialogue, rows
from gpt2_jax.data.dialogue import Turn
from gpt2_jax.data.layouts import chats
from gpt2_jax.data.layouts.base import FirstRows, Layout, Question
from gpt2_jax.data.parts import Part
from gpt2_jax.data.readers import text
from gpt2_jax.data.rows import BadRow, Cells
from gpt2_jax.tokenizer import END_OF_TEXT

_MAX_LITERAL = 1 << 22  # characters
_USUAL = ("text", "messages")
_DIALOGUES = ("messages", "conversations", "conversation")
_OTHER_TEXTS = ("full_text", "content", "contents", "message")


def recognise(sample: FirstRows) -> Layout | None:
    """Returns a layout for `data.column`, else the only field, else `text`, else `messages`."""
    name = chosen(sample, list(sample.cells))
    if not name or sample.options.column:
        return _layout(sample, name) if name else None
    value = rows.find(sample.cells, name)
    holds_more = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    # Each message of an export may have a "type" and a "text", as the pieces of one text do.
    if holds_more and (dialogue.is_messages(value) or name == "text" and rows.is_rich_text(value)):
        holds_more = False
    if holds_more or isinstance(value, dict) or value == [] and len(sample.cells) > 1:
        return None
    return _layout(sample, name)


def recognise_others(sample: FirstRows) -> Layout | None:
    """Returns a layout for a dialogue field, such as ShareGPT's, or a usual text field.

    The field may be nested.
    """
    leaves = rows.leaves(sample.cells)
    talks = [name for name, value in leaves.items() if messages_of(value, name)]
    if name := talks[0] if len(talks) == 1 else rows.first_of(dict.fromkeys(talks), _DIALOGUES):
        return _layout(sample, name)
    for usual in ("text", *_OTHER_TEXTS):
        found = [name for name in leaves if name.rpartition(".")[2].strip().casefold() == usual]
        found.sort(key=lambda name: name.count("."))
        if found and isinstance(leaves[found[0]], str | bytes | None):
            return _layout(sample, found[0])
    return None


def chosen(sample: FirstRows, names: Sequence[str], usual: Sequence[str] = _USUAL) -> str:
    """Returns the column to read: `data.column`, the only name, or a `usual` one, else ""."""
    where, cells, options = sample[:3]
    if options.column:
        rows.cell(cells, options.column, where)
        return rows.first_of(cells, [options.column]) or options.column
    names = [name for name in names if name.strip()]
    if len(names) == 1 and not sample.by_name:
        return names[0]
    return rows.first_of(dict.fromkeys(names), usual)


def refuse(sample: FirstRows, names: Sequence[str]) -> NoReturn:
    """Raises BadRow to ask the user which of `names` holds the text."""
    cells = sample.cells
    offered = type(cells)({name: cells[name] for name in names})  # type: ignore[call-arg]
    pair = ""
    if len(names) > 1 and not sample.options.prompt_column:
        pair = "If one is a prompt and another its answer, set data.prompt_column to the prompt. "
    raise BadRow(
        f"{getattr(cells, 'header', sample.where)}: which column holds the text? {pair}Write a "
        f"data.template, or set data.column (--column) to one of: {rows.offered(offered)}"
    )


def _layout(sample: FirstRows, name: str) -> Layout:
    first = sample.cells.keys()
    is_only = len(first) == 1 and not sample.options.column

    def read(cells: Cells, where: str) -> str | list[Turn]:
        value = rows.cell(cells, name, where)
        if is_only and cells.keys() != first and name in first:
            _check_later_row(FirstRows(where, cells, sample.options), name)
        if messages := messages_of(value, name):
            system = rows.text(cells.get("system"), where)
            turns = dialogue.from_messages(messages, where)
            return [Turn("persona", system), *turns] if system else turns
        return "" if value == [] else rows.text(value, where)

    def parts(cells: Cells, where: str) -> list[Part]:
        value = read(cells, where)
        return documents(value, where) if isinstance(value, str) else chats.parts(value, where)

    def question(cells: Cells, where: str) -> Question:
        value = read(cells, where)
        return Question([value]) if isinstance(value, str) else chats.question(value, where)

    is_talk = bool(messages_of(rows.find(sample.cells, name), name))
    is_plain = sample.options.column or name.strip().casefold() == "text"
    announced = f"{name[:40]!r} as dialogues" if is_talk else "" if is_plain else repr(name[:40])
    return Layout((name, "system") if is_talk else (name,), parts, question, announced)


def _check_later_row(sample: FirstRows, name: str) -> None:
    """Raises BadRow if a later row shows that the first row's only column is not the text.

    That can happen because JSON may omit an empty cell.
    """
    names = list(sample.cells)
    own = chosen(sample, names) or refuse(sample, names)
    if not rows.matching([own], name):
        raise BadRow(
            f"{sample.where} has a column {own!r}, which the first row lacks. Add it there, or "
            f"set data.column (--column) to {name!r}."
        )


def messages_of(value: Any, name: str) -> list[Any]:
    """Returns a cell's messages, or []. It parses those that a CSV file holds as a string."""
    if isinstance(value, str) and value.startswith("[") and rows.matching(_DIALOGUES, name):
        # pandas writes a list as Python spells it. Only literals are read, and nothing runs.
        is_python = value.startswith("[{'") and len(value) < _MAX_LITERAL
        try:
            value = ast.literal_eval(value) if is_python else json.loads(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return []
    return value if dialogue.is_messages(value) else []


def documents(cell: str, where: str) -> list[Part]:
    if END_OF_TEXT in cell:
        return list(text.split([cell], "file", where))
    return [Part(cell)] if cell.strip() else []
