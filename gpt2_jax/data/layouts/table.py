"""Lists every layout and chooses among them. To add one, add a module and a line in LAYOUTS."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

from gpt2_jax.data import nested
from gpt2_jax.data.layouts import alpaca, chats, column, pairs, templated, token_ids
from gpt2_jax.data.layouts.base import FirstRows, Layout
from gpt2_jax.data.notices import notice
from gpt2_jax.data.parts import ReadOptions
from gpt2_jax.data.rows import BadRow, Row, Unreadable
from gpt2_jax.tokenizer import Tokenizer

Recognise = Callable[[FirstRows], Layout | None]
ChooseLayout = Callable[[FirstRows], Layout]  # raises BadRow

# In the order in which they are asked, each with whether it applies where data.column is set.
LAYOUTS: tuple[tuple[Recognise, bool], ...] = (
    (templated.recognise, False),
    (pairs.recognise_named, True),
    (chats.recognise_personachat, False),
    (alpaca.recognise, False),
    (token_ids.recognise, True),
    (column.recognise, True),
    (pairs.recognise, False),
    (column.recognise_others, False),
)
_FIRST_ROWS = 50


def choose(sample: FirstRows) -> Layout:
    for recognise, takes_column in LAYOUTS:
        if (takes_column or not sample.options.column) and (layout := recognise(sample)):
            return layout
    return column.refuse(sample, list(sample.cells))


def laid_out(
    rows: Iterable[Row],
    options: ReadOptions,
    tokenizer: Tokenizer | None = None,
    by: ChooseLayout = choose,
) -> tuple[Layout | BadRow | None, Iterator[Row]]:
    """Returns a table's layout and its rows, unwrapped if they are nested in other rows.

    In place of the layout it returns a BadRow if none fits, or None if no sampled row can be read.
    """
    rows = iter(rows)
    first: list[Row] = []
    samples: list[FirstRows] = []
    refusal = None
    for where, cells in itertools.islice(rows, _FIRST_ROWS):
        first.append((where, cells))
        if isinstance(cells, Unreadable):
            continue
        samples.append(FirstRows(where, cells, options, tokenizer))
        try:
            return by(samples[-1]), itertools.chain(first, rows)
        except BadRow as error:
            refusal = refusal or error
    rows = itertools.chain(first, rows)
    if found := _inside(samples, by):
        layout, path, by_path = found
        name = first[0][0].rpartition(", ")[0]
        notice(f"{name}: its rows are the items of {'.'.join(path)!r}.", topic=f"inside {path}")
        return layout, _unwrapped(rows, path, by_path)
    return refusal, rows


def _inside(samples: list[FirstRows], by: ChooseLayout) -> tuple[Layout, nested.Path, bool] | None:
    """Returns the layout and path of the longest nested list that has a layout, or None.

    The third value is whether the layout names its fields by their full path.
    """
    tables: dict[nested.Path, list[FirstRows]] = {}
    for sample in samples:
        for path, items in nested.tables(sample.cells).items():
            by_name = len(sample.cells) > 1
            tables.setdefault(path, []).extend(
                sample._replace(cells=item, by_name=by_name) for item in items
            )
    found: dict[nested.Path, tuple[Layout, nested.Path, bool]] = {}
    for path in sorted(tables, key=len):
        # What lies inside a row, such as its links or reactions, is part of it.
        if any(path[: len(outer)] == outer for outer in found):
            continue
        for by_path, sample in itertools.product((False, True), tables[path][:_FIRST_ROWS]):
            cells = nested.under(path if by_path else (), sample.cells)
            with contextlib.suppress(BadRow):
                found[path] = by(sample._replace(cells=cells)), path, by_path
                break
    return found[max(found, key=lambda path: len(tables[path]))] if found else None


def _unwrapped(rows: Iterator[Row], path: nested.Path, by_path: bool) -> Iterator[Row]:
    for where, cells in rows:
        if isinstance(cells, Unreadable):
            yield where, cells
        for number, item in enumerate(nested.at(cells, path), 1):
            yield f"{where}, {path[-1]} {number}", nested.under(path if by_path else (), item)
