"""Reads CoNLL files: one word per line with its tag last, and a blank line after a sentence."""

import itertools
import re
from collections.abc import Iterator

from gpt2_jax.data.decoding import Text
from gpt2_jax.data.labelled import words
from gpt2_jax.data.readers.source import OpenFile
from gpt2_jax.data.rows import MAX_ROW, Row, Unreadable

_SAMPLE = 200  # lines
_BETWEEN = re.compile(r"[ \t]+")  # only these separate cells; other spaces may be words
_NO_WORD = re.compile(r"-DOCSTART-|# [\w .-]+ = |#\s*$")


def _cells(line: str) -> list[str]:
    line = line.strip(" \t\r\n")
    cells = line.split("\t") if "\t" in line else _BETWEEN.split(line)
    return [cell.strip(" ") for cell in cells if cell.strip(" ")]


def recognises(source: OpenFile, lax: bool) -> bool:
    """Returns whether most early lines end in a tag such as O or B-x, or any tag with `lax`."""
    with Text(source.name, source.stream, source.options, in_rows=True) as text:
        lines = list(itertools.islice(text.lines(MAX_ROW), _SAMPLE))
        text.rewind()
    rows = [cells for line in lines if not _NO_WORD.match(line) and (cells := _cells(line))]
    tagged = sum(len(row) > 1 and (lax or _is_tag(row[-1])) for row in rows)
    return 2 * tagged > len(rows)


def _is_tag(cell: str) -> bool:
    return cell == words.OUTSIDE or bool(words.parse(cell)[0])


def read(source: OpenFile) -> Iterator[Row]:
    """Yields a row of `text` and `spans` for each sentence."""
    with Text(source.name, source.stream, source.options, in_rows=True) as text:
        lines = enumerate(text.lines(MAX_ROW), 1)
        numbered = ((n, _cells(line)) for n, line in lines if not _NO_WORD.match(line))
        for filled, group in itertools.groupby(numbered, lambda line: bool(line[1])):
            if filled:
                yield _sentence(source.name, list(group))


def _sentence(name: str, lines: list[tuple[int, list[str]]]) -> Row:
    where = f"{name}, line {lines[0][0]}"
    if lacking := [number for number, cells in lines if len(cells) < 2]:
        return where, Unreadable(f"{name}, line {lacking[0]} needs a word and a tag. Correct it.")
    text, spans = words.joined([c[0] for _, c in lines], [c[-1] for _, c in lines])
    return where, {"text": text, "spans": [span._asdict() for span in spans or ()]}
