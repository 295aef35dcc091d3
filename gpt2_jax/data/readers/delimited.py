"""CSV and TSV files, as spreadsheets and scripts write them."""

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gpt2_jax.data.files import Text
from gpt2_jax.data.parts import Options
from gpt2_jax.data.rows import MAX_ROW, Row, columns, matching
from gpt2_jax.errors import UserError, notice

_SAMPLE_ROWS = 60
_SAMPLE_CHARACTERS = 1 << 20
_TITLE_ROWS = 20
# A table of one column has no delimiter, and writers differ in what they quote there.
_NO_DELIMITER = "\x1f"

Record = tuple[int, list[str]]  # its first line's number, and its cells


class Header(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str


def read(source: Text, options: Options, usual_delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    header = _find_header(source, options, usual_delimiter)
    if header is None:
        return
    names = [cell.strip() for cell in header.cells]
    chosen = columns(names, options, f"{source.file}, line {header.line}")
    if header.line > 1 or not (options.column or matching(chosen, "text")):
        notice(f"{source.file}: line {header.line} is the header; reading {chosen[-1][:40]!r}.")
    places = {name: names.index(name) for name in chosen}
    style = _style(source, header, usual_delimiter)
    for line, cells in _records(_lines_from(source, header.line), header.line, source, **style):
        where = f"{source.file}, line {line}"
        if _filled(cells[len(names) :]):
            raise UserError(
                f"{where} has {len(cells)} cells and the header has {len(names)}. Put double "
                f"quotes around a cell that holds {header.delimiter!r}."
            )
        repeats_header = len(names) > 1 and [cell.strip() for cell in cells] == names
        if line > header.line and not repeats_header:
            yield where, {name: cells[i] if i < len(cells) else None for name, i in places.items()}


def _lines_from(source: Text, line: int) -> Iterator[str]:
    source.rewind()
    return itertools.islice(source.lines(MAX_ROW), line - 1, None)


def _records(lines: Iterable[str], first: int, source: Text, **style: Any) -> Iterator[Record]:
    """The rows that are not blank."""
    reader, line = csv.reader(lines, **style), first
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise _BadQuotes(
            f"{source.file}, line {line}: {error}. A cell that starts with a double quote must "
            f'end with one, spell those inside it as "", and hold at most {MAX_ROW:,} characters.'
        ) from None


class _BadQuotes(UserError):
    pass


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _style(source: Text, header: Header, usual_delimiter: str) -> dict[str, Any]:
    spaced = len(header.cells) > 1 and all(cell[:1] == " " for cell in header.cells[1:])
    style = {"delimiter": header.delimiter, "strict": True, "skipinitialspace": spaced}
    if usual_delimiter == "\t":
        # Spreadsheets quote the cells of a TSV file. Scripts often do not, and then a quotation
        # mark is text.
        try:
            for _ in _records(_lines_from(source, header.line), header.line, source, **style):
                pass
        except _BadQuotes:
            notice(f"{source.file} does not quote its cells; its quotation marks are read as text.")
            return style | {"quoting": csv.QUOTE_NONE}
    return style


def _find_header(source: Text, options: Options, usual_delimiter: str) -> Header | None:
    lines, size = [], 0
    for line in source.lines(MAX_ROW):
        lines.append(line)
        size += len(line)
        if size > _SAMPLE_CHARACTERS:
            break
    samples: dict[str, list[Record]] = {}
    for delimiter in dict.fromkeys(usual_delimiter + ",;\t|"):
        records = _records(lines, 1, source, delimiter=delimiter)
        samples[delimiter] = []
        with contextlib.suppress(_BadQuotes):  # reported when the rows are read
            samples[delimiter].extend(itertools.islice(records, _SAMPLE_ROWS))
    named = [found for item in samples.items() if (found := _by_name(*item, options))]
    shaped = [found for item in samples.items() if (found := _by_shape(*item))]
    if found_headers := named or shaped:
        header = min(found_headers, key=lambda header: (header.line, -len(header.cells)))
    elif samples[usual_delimiter]:
        at = _after_title(samples[usual_delimiter])
        firsts = [Header(*row, d) for d, rows in samples.items() for row in rows if row[0] == at]
        header = max(firsts, key=lambda header: len(header.cells))
    else:
        return None
    return header if len(header.cells) > 1 else header._replace(delimiter=_NO_DELIMITER)


def _by_name(delimiter: str, records: list[Record], options: Options) -> Header | None:
    """The first row that names the wanted column, if only a title comes before it."""
    widest, after = 0, 1
    for line, cells in records[:_TITLE_ROWS]:
        names = [cell.strip().strip('"') for cell in cells]
        if matching(names, options.column or options.prompt_column or "text"):
            asked = options.column or options.prompt_column
            # Otherwise "text" is a value in a table that began earlier.
            set_apart = widest < max(2, _filled(cells)) or line > after
            return Header(line, cells, delimiter) if asked or set_apart else None
        widest, after = max(widest, _filled(cells)), line + 1 + "".join(cells).count("\n")
    return None


def _after_title(records: list[Record]) -> int:
    """The header's line where no name or shape shows it, as in a table of one column."""
    plain = [row for row in records if not row[1][0].startswith(("#", "sep="))] or records
    (line, cells), *rest = plain
    # A title is several words, and a blank line parts it from a name of one word.
    if rest and rest[0][0] > line + 1 and " " in cells[0].strip():
        return rest[0][0] if "".join(rest[0][1]).strip().isidentifier() else line
    return line


def _by_shape(delimiter: str, records: list[Record]) -> Header | None:
    """The first row of several cells, if all the rows after it have as many."""
    for i, (line, cells) in enumerate(records[: min(_TITLE_ROWS, len(records) - 1)]):
        if _filled(cells) > 1 or not cells[0].strip():  # pandas leaves its index unnamed
            even = all(len(row) == len(cells) for _, row in records[i:])
            return Header(line, cells, delimiter) if even else None
    return None
