"""Reads Excel workbooks a row at a time. Formulas give the values that were saved with them."""

import contextlib
import datetime
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from gpt2_jax.data import streams
from gpt2_jax.data.notices import notice
from gpt2_jax.data.readers import headers
from gpt2_jax.data.readers.headers import CellList
from gpt2_jax.data.readers.source import OpenFile
from gpt2_jax.data.rows import Row
from gpt2_jax.errors import UserError

MAX_PART_BYTES = 1 << 30  # all but the sheets is held in memory


def read(source: OpenFile) -> Iterator[Row]:
    """Yields the rows of the first sheet that names the wanted column, or else of the fullest.

    The fullest sheet is the one with the most filled cells in its first rows.
    """
    options = source.options
    with contextlib.closing(_workbook(source)) as book:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        samples = {sheet: _sample(sheet, source.name) for sheet in sheets}
        sheets = [sheet for sheet in sheets if samples[sheet]]
        if not sheets:
            return
        fullest = max(sheets, key=lambda s: sum(headers.filled(r.cells) for r in samples[s]))
        sheet = next((s for s in sheets if headers.by_name(samples[s], options)), fullest)
        if others := [repr(other.title) for other in sheets if other is not sheet]:
            notice(f"{source.name}: reading the sheet {sheet.title!r}, not {', '.join(others)}.")
        # A table need not begin in the first column.
        margin = min(next(i for i, c in enumerate(r.cells) if c.strip()) for r in samples[sheet])
        sample = [r._replace(cells=r.cells[margin:]) for r in samples[sheet]]
        place, header, advice = f"{source.name}, row", None, ""
        if options.names:
            start = headers.first_without_header(sample, options, place)
            advice = "Give one name for each column."
        else:
            header = headers.by_name(sample, options) or _first_full_row(sample)
            start = header.line
        records = (r for r in _records(sheet, source.name) if r.line >= start)
        records = (r._replace(cells=r.cells[margin:]) for r in records)
        yield from headers.rows(records, header, options, place, advice)


def _first_full_row(sample: list[CellList]) -> CellList:
    wide = [record for record in sample if headers.filled(record.cells) > 1]
    if 2 * len(wide) < len(sample):
        return headers.after_title(sample)
    above = [record for record in sample if record.line == wide[0].line - 1]
    return above[0] if above and not above[0].cells[0].strip() else wide[0]  # pandas' index


@contextlib.contextmanager
def _reported(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise streams.damaged(name, error) from error


def _workbook(source: OpenFile) -> Any:
    import openpyxl  # slow to import, and most corpora do not need it

    with _reported(source.name), warnings.catch_warnings(action="ignore"):  # about styles
        parts = zipfile.ZipFile(source.stream).infolist()
        if sum(p.file_size for p in parts if "worksheets/" not in p.filename) > MAX_PART_BYTES:
            raise UserError(
                f"{source.name} unpacks to more than {MAX_PART_BYTES >> 20:,} MiB beside its "
                "sheets, the limit for a workbook. Save it as CSV, which has none."
            )
        return openpyxl.load_workbook(source.stream, read_only=True, data_only=True)


def _sample(sheet: Any, name: str) -> list[CellList]:
    return list(itertools.islice(_records(sheet, name), headers.SAMPLE_ROWS))


def _records(sheet: Any, name: str) -> Iterator[CellList]:
    from openpyxl.utils.escape import unescape

    with _reported(name):
        sheet.reset_dimensions()  # some writers state them wrongly
        for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
            cells = [unescape(_text(value)) for value in values]
            if headers.filled(cells):
                yield CellList(line, cells)


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # as many digits as Excel shows
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value)
