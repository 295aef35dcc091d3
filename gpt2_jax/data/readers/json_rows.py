"""Reads JSON and JSON Lines. Either extension is used for either, so the content decides."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gpt2_jax.data.decoding import Text
from gpt2_jax.data.readers import json_shapes
from gpt2_jax.data.readers.source import OpenFile
from gpt2_jax.data.rows import MAX_ROW, Number, Row, Unreadable
from gpt2_jax.errors import UserError

MAX_JSON = 1 << 28  # characters that are parsed at once
_BLOCK = 1 << 18

_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None)
_SPACE = re.compile(r"[ \t\n]*")
# Exports for a browser, such as Twitter's, assign their list of objects to a variable.
_ASSIGNMENT = re.compile(r'\s*(?:(?:var|let|const) +)?[\w$.]+ *=\s*(?=\[\s*(?:\{\s*"|\]))')


def read_json(source: OpenFile) -> Iterator[Row]:
    return _read(source, named_lines=False)


def read_lines(source: OpenFile) -> Iterator[Row]:
    return _read(source, named_lines=True)


def is_assignment(source: OpenFile) -> bool:
    """Returns whether a script does nothing but assign a list of JSON objects to a variable."""
    with Text(source.name, source.stream, source.options, in_rows=True) as text:
        block = text.read(_BLOCK)
        fits, end = bool(_ASSIGNMENT.match(block)), ""
        while fits and block:
            end, block = (end + block).rstrip()[-2:], text.read(_BLOCK)
        text.rewind()
    return fits and end.removesuffix(";").endswith("]")


def read_assignment(source: OpenFile) -> Iterator[Row]:
    with Text(source.name, source.stream, source.options, in_rows=True) as text:
        yield from _rows(_numbered(_List(text, after=_ASSIGNMENT).items(), text), source)


def _read(source: OpenFile, named_lines: bool) -> Iterator[Row]:
    with Text(source.name, source.stream, source.options, in_rows=True) as text:
        start, by_lines = _shape(text, named_lines)
        text.rewind()
        if by_lines:
            values = _lines(text)
        elif start == "[":
            values = _numbered(json_shapes.rows_of_list(_List(text).items(), source), text)
        else:
            values = _numbered(iter(json_shapes.rows_inside(_whole(text), source)), text)
        yield from _rows(values, source)


def _rows(values: Iterator[tuple[str, Any]], source: OpenFile) -> Iterator[Row]:
    for where, value in values:
        if isinstance(value, Unreadable) or isinstance(value, dict) and value:
            yield where, value
        elif value is not None and value != {}:
            yield where, json_shapes.named(value, where, source)


def _numbered(values: Iterator[Any], text: Text) -> Iterator[tuple[str, Any]]:
    return ((f"{text.file}, row {number}", value) for number, value in enumerate(values, 1))


def _shape(text: Text, named_lines: bool) -> tuple[str, bool]:
    """Returns the first non-blank character, and whether the file has one row per line."""
    start, lines, ended = "", 0, True
    while lines < 2 and (piece := text.read(_BLOCK, line=True)):  # a line may be the whole file
        if not piece.isspace():
            start, lines, ended = start or piece.lstrip()[0], lines + ended, False
        ended = ended or piece.endswith("\n")
    if lines < 2:
        return start, not start or named_lines and start != "["
    text.rewind()
    while (first := text.read(MAX_ROW, line=True)).isspace():
        pass
    first = first.strip()
    if named_lines:
        return start, first != "{" and (start != "[" or first[-1] == "]")
    try:
        return start, _DECODER.decode(first) is not None
    except (ValueError, RecursionError):
        return start, False


def _lines(text: Text) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.lines(MAX_ROW), 1):
        if line := line.rstrip():
            try:
                value = _DECODER.decode(line)
            except (json.JSONDecodeError, RecursionError) as error:
                value = Unreadable(_invalid(error, text.file, number))
            yield f"{text.file}, line {number}", value


def _invalid(error: Exception, file: str, line: int, column: int = 0) -> str:
    """Returns the message for a JSON error in text that began at `line` and `column`."""
    if not isinstance(error, json.JSONDecodeError):
        return f"{file}, line {line} is nested too deeply. Flatten it."
    return (
        f"{file}, line {line + error.lineno - 1} is not valid JSON: {error.msg}, at character "
        f"{error.colno + column * (error.lineno == 1)}. Correct it there."
    )


def _too_long(file: str) -> UserError:
    return UserError(
        f"{file} holds an object longer than {MAX_JSON:,} characters, the limit for JSON. Write "
        "it as a list of rows or as JSON Lines, which have none."
    )


def _whole(text: Text) -> Any:
    whole = text.read(MAX_JSON + 2)
    if len(whole) > MAX_JSON:
        raise _too_long(text.file)
    try:
        return _DECODER.decode(whole.rstrip())
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(_invalid(error, text.file, 1)) from None


class _List:
    """Parses a file that is one list, with only a few of its items in memory."""

    def __init__(self, text: Text, after: re.Pattern[str] = _SPACE) -> None:
        self._text, self._line, self._column = text, 1, 0
        self._buffer = text.read(_BLOCK)
        self._at = match.end() if (match := after.match(self._buffer)) else 0
        self._ends = ("",) if after is _SPACE else ("", ";")

    def items(self) -> Iterator[Any]:
        try:
            self._expect("[")
            more = self._peek() != "]"
            while more:
                yield self._item()
                if more := self._peek() != "]":
                    self._expect(",")
                    self._peek()
            self._at += 1
            while (rest := self._peek()) and (rest in self._ends or rest.isspace()):
                self._at += 1
            if rest:
                raise json.JSONDecodeError("Extra data", self._buffer, self._at)
        except (json.JSONDecodeError, RecursionError) as error:
            raise UserError(_invalid(error, self._text.file, self._line, self._column)) from None

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            raise json.JSONDecodeError(f"Expecting {character!r}", self._buffer, self._at)
        self._at += 1

    def _peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end of the file."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._refill():
                return self._buffer[self._at : self._at + 1]

    def _item(self) -> Any:
        # An item cut off by the buffer's end fails or parses as a shorter number, so read more.
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._buffer) - 16 or "Unterminated" in error.msg
                if not is_cut or not self._refill():
                    raise
            else:
                if end < len(self._buffer) - 2 or not self._refill():
                    self._at = end
                    return value

    def _refill(self) -> bool:
        left = len(self._buffer) - self._at
        if left > MAX_JSON:
            raise _too_long(self._text.file)
        if not (more := self._text.read(max(_BLOCK, left))):
            return False
        done = self._buffer[: self._at]
        self._line += done.count("\n")
        self._column = len(done) - done.rfind("\n") - 1 + self._column * ("\n" not in done)
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return True
