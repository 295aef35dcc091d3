"""Splits text of any length into documents."""

import re
from collections.abc import Iterable, Iterator

from gpt2_jax.data.parts import Part, Then
from gpt2_jax.data.rows import MAX_ROW, Row
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import END_OF_TEXT

BLOCK = 1 << 18
MAX_BLANK = 1 << 22

_MARKER = re.escape(END_OF_TEXT)
_SEPARATORS = {
    "file": re.compile(_MARKER),
    "lines": re.compile(rf"{_MARKER}|\n"),
    "paragraphs": re.compile(rf"{_MARKER}|\n[^\S\n]*\n"),
}


def split(blocks: Iterable[str], documents: str, name: object) -> Iterator[Part]:
    """Yields the non-blank documents as parts. Block boundaries do not affect the documents."""
    trim = documents == "paragraphs"
    pending, started = "", False
    for block in blocks:
        *finished, pending = _SEPARATORS[documents].split(pending + block)
        for text in finished:
            yield from _ending(text, started, trim)
            started = False
        # Holds back what the next block may turn into a separator.
        if head := pending[: -len(END_OF_TEXT)].rstrip():
            yield Part(_trim_start(head) if trim and not started else head, Then.MORE)
            pending, started = pending[len(head) :], True
        if len(pending) > MAX_BLANK:
            raise UserError(
                f"{name} holds more than {MAX_BLANK:,} blank characters in a row, which is the "
                "limit. Remove them."
            )
    yield from _ending(pending, started, trim)


def as_rows(parts: Iterable[Part], column: str, name: str) -> Iterator[Row]:
    """Yields each document as a row of one column."""
    pieces, size, number = [], 0, 1
    for part in parts:
        pieces.append(str(part.content))
        if (size := size + len(part.content)) > MAX_ROW:
            raise UserError(
                f"{name}, document {number} is longer than {MAX_ROW:,} characters, the limit for "
                "a row. Set data.documents to lines or paragraphs."
            )
        if part.then is Then.END:
            yield f"{name}, document {number}", {column: "".join(pieces)}
            pieces, size, number = [], 0, number + 1


def _ending(text: str, started: bool, trim: bool) -> Iterator[Part]:
    if trim:
        text = _trim_end(text if started else _trim_start(text))
    if started or text.strip():
        yield Part(text)


def _trim_start(text: str) -> str:
    """Drops blank lines, and keeps the first line's indentation."""
    return text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]


def _trim_end(text: str) -> str:
    end = text.find("\n", len(text.rstrip()))
    return text if end < 0 else text[:end]
