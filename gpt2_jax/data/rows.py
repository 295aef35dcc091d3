"""Turns the rows of a table, whatever its format, into documents."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gpt2_jax.data import dialogue
from gpt2_jax.data.parts import DOCUMENT_START, LEARNED, Options, Part, Then
from gpt2_jax.data.readers import text
from gpt2_jax.errors import UserError, notice
from gpt2_jax.tokenizer import END_OF_TEXT

MAX_ROW = 1 << 26  # characters

# Where a row is, such as "poems.csv, line 7", and its cells by column.
Row = tuple[str, Mapping[str, Any]]


def matching(names: Iterable[str], wanted: str) -> list[str]:
    """The names that are `wanted`; failing that, those that are but for case and spaces."""
    names = list(names)
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().casefold() == wanted.strip().casefold()]


def columns(names: Sequence[str], options: Options, where: str) -> list[str]:
    """The columns to read: the prompt's, if there is one, then the one to learn."""
    prompt = []
    if options.prompt_column:
        prompt = [_named(names, options.prompt_column, "data.prompt_column", where)]
    others = [name for name in names if name.strip() and name not in prompt]
    if options.column:
        return [*prompt, _named(others, options.column, "data.column", where)]
    if {"personality", "utterances"} <= set(others) and not prompt:
        return ["personality", "utterances"]
    for found in (others, matching(others, "text"), matching(others, "messages")):
        if len(found) == 1:
            return prompt + found
    raise UserError(
        f"{where}: which column holds the text? Set data.column (--column for prepare) to one "
        f"of: {_listed(others)}."
    )


def _named(names: Sequence[str], wanted: str, key: str, where: str) -> str:
    found = matching(names, wanted)
    if len(found) > 1:
        raise UserError(f"{where} has {len(found)} columns called {wanted!r}. Rename all but one.")
    if not found:
        raise UserError(
            f"{where} has no column {wanted!r}. Add it, or set {key} to one of: {_listed(names)}."
        )
    return found[0]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30]) or "(it has none)"


def parts(rows: Iterable[Row], options: Options) -> Iterator[Part]:
    """The first row decides the columns."""
    chosen: list[str] = []
    dropped, first_dropped = 0, ""
    for where, row in rows:
        if not chosen:
            chosen, first_names = columns(list(row), options, where), row.keys()
        cells = [
            row[name if name in row else _named(list(row), name, "data.column", where)]
            for name in chosen
        ]
        # JSON may omit an empty cell, so the first row's only column need not be the text.
        if row.keys() != first_names:
            own = columns(list(row), options, where)
            if not matching(own, chosen[-1]):
                raise UserError(
                    f"{where} has a column {own[-1]!r}, which the first row lacks. Add it there, "
                    f"or set data.column (--column for prepare) to {chosen[-1]!r}."
                )
        found = _row_parts(cells, chosen, options, where)
        if not found:
            dropped, first_dropped = dropped + 1, first_dropped or where
        yield from found
    if dropped:
        notice(f"Left out {dropped:,} row(s) with nothing to learn. The first is {first_dropped}.")


def _row_parts(cells: list[Any], names: list[str], options: Options, where: str) -> list[Part]:
    if options.prompt_column:
        prompt, reply = (_text(cell, where) for cell in cells)
        reply = reply.removesuffix(END_OF_TEXT)
        # Without a prompt, generation starts from the end-of-text token.
        given = Part(prompt if prompt.strip() else END_OF_TEXT, Then.NEXT, DOCUMENT_START)
        return [given, Part(reply, Then.END, LEARNED)] if reply.strip() else []
    if len(cells) == 2:
        talks = list(dialogue.from_personachat(dict(zip(names, cells, strict=True)), where))
    elif isinstance(cells[0], list) and all(isinstance(item, dict) for item in cells[0]):
        talks = [dialogue.from_messages(cells[0], where)]
    elif END_OF_TEXT in (cell := _text(cells[0], where)):
        return list(text.split([cell], "file", where))
    else:
        return [Part(cell)] if cell.strip() else []
    found = (part for talk in talks for part in dialogue.parts(talk))
    return [part._replace(content=_text(part.content, where)) for part in found]


def _text(cell: Any, where: str) -> str:
    if isinstance(cell, list | dict | bool):
        raise UserError(
            f"{where} holds {str(cell)[:60]} where a text belongs. Correct it, or set "
            "data.column to another column."
        )
    try:
        value = cell.decode() if isinstance(cell, bytes) else "" if cell is None else str(cell)
        value.encode()
    except UnicodeError as error:
        raise UserError(
            f"{where} is not valid Unicode ({error.args[-1]}). Correct or remove that row."
        ) from None
    return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
