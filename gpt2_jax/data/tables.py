"""Applies a layout to a table's rows, handles bad rows, and reports what was left out."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpt2_jax.aliases import T
from gpt2_jax.data import rows as cells_lib
from gpt2_jax.data.layouts import table
from gpt2_jax.data.layouts.base import Layout
from gpt2_jax.data.notices import notice
from gpt2_jax.data.parts import Part, ReadOptions
from gpt2_jax.data.rows import BadRow, BadUnicode, Cells, Row, Unreadable
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import Tokenizer

_WORD = re.compile(r"[^\W\d_]")
_NESTED_ROWS = 200  # rows checked for unused nested fields; later, only top-level ones are


def each(
    rows: Iterable[Row], options: ReadOptions, work: Callable[[Cells, str], T]
) -> Iterator[tuple[str, Cells, T]]:
    """Yields each row's location, its cells, and the result of `work(cells, location)`.

    A row that cannot be read, or for which `work` raises BadRow, is an error, or with
    `data.skip_bad_rows` is left out and counted.
    """
    skipped, first_skipped, mended, first_mended = 0, "", 0, ""
    for where, cells in rows:
        try:
            if isinstance(cells, Unreadable):
                raise BadRow(cells.reason)
            try:
                result = work(cells, where)
            except BadUnicode:
                if options.encoding_errors != "replace":
                    raise
                cells, mended, first_mended = (
                    cells_lib.mended(cells),
                    mended + 1,
                    first_mended or where,
                )
                result = work(cells, where)
        except BadRow as error:
            if not options.skip_bad_rows:
                raise UserError(
                    f"{error} To leave out such rows, set data.skip_bad_rows."
                ) from None
            skipped, first_skipped = skipped + 1, first_skipped or str(error)
        else:
            yield where, cells, result
    if mended:
        notice(f"Replaced bad characters in {mended:,} row(s). The first is {first_mended}.")
    if skipped:
        notice(f"Skipped {skipped:,} bad row(s). The first: {first_skipped.split('. ')[0]}.")


def with_layout(
    rows: Iterable[Row], options: ReadOptions, tokenizer: Tokenizer | None, by: table.ChooseLayout
) -> tuple[Layout | None, Iterator[Row]]:
    """Returns a layout and rows as `table.laid_out` does, but raises if no layout fits.

    The layout is None for a table without readable rows.
    """
    layout, rows = table.laid_out(rows, options, tokenizer, by)
    if isinstance(layout, BadRow):
        raise UserError(str(layout))
    if layout is None:  # so far there are only bad rows
        good = ((where, cells) for where, cells, _ in each(rows, options, lambda *_: None))
        layout, rows = table.laid_out(good, options, tokenizer, by)
        if isinstance(layout, BadRow):
            raise UserError(str(layout))
    return layout, rows


def parts(
    name: str,
    rows: Iterable[Row],
    options: ReadOptions,
    tokenizer: Tokenizer | None,
    chosen: Callable[[Layout], object],
    by: table.ChooseLayout = table.choose,
) -> Iterator[Part]:
    """Yields the document parts of the table `name`, and calls `chosen` with its layout."""
    layout, rows = with_layout(rows, options, tokenizer, by)
    if layout is None:
        return
    chosen(layout)
    unused = _Unused(layout.fields)
    empty, first_empty = 0, ""
    for where, cells, found in each(rows, options, layout.parts):
        unused.look_at(cells)
        if not found:
            empty, first_empty = empty + 1, first_empty or where
        yield from found
    if layout.announced or unused.names:
        read = layout.announced or ", ".join(repr(field[:40]) for field in layout.fields)
        listed = ", ".join(repr(field[:40]) for field in unused.names[:20])
        rest = f" Not used, though they hold text: {listed}. data.template can take them in."
        said = f"reading {read}.{rest * bool(listed)}"
        notice(f"{name}: {said}", topic=said)
    if empty:
        notice(f"Left out {empty:,} row(s) with nothing to learn. The first is {first_empty}.")


class _Unused:
    """Collects the fields that hold text in some row but that the layout does not read."""

    def __init__(self, used: Sequence[str]) -> None:
        self.names: list[str] = []
        self._used = [f".{name.strip().casefold()}." for name in used]
        self._settled: set[str] = set()
        self._rows = 0

    def look_at(self, cells: Cells) -> None:
        self._rows += 1
        for name, value in (
            cells_lib.leaves(cells) if self._rows <= _NESTED_ROWS else cells
        ).items():
            if name in self._settled or len(self.names) > 20:
                continue
            dotted = f".{name.strip().casefold()}."
            if any(self._covers(used, dotted, len(cells) == 1) for used in self._used):
                self._settled.add(name)
            elif _holds_text(value):
                self._settled.add(name)
                self.names.append(name)

    @staticmethod
    def _covers(used: str, name: str, wrapped: bool) -> bool:
        return name.startswith(used) or used.startswith(name) or wrapped and name.endswith(used)


def _holds_text(value: object) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
        return any(map(_holds_text, value.values() if isinstance(value, dict) else [value]))
    return type(value) is str and _WORD.search(value) is not None
