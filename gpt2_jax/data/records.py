"""Reads the rows of any file, table or list, for work that keeps each row with its result."""

import os
from collections.abc import Iterator
from pathlib import Path

from gpt2_jax.data import corpus, memory, notices, tables
from gpt2_jax.data.corpus import Corpus
from gpt2_jax.data.layouts import table
from gpt2_jax.data.parts import ReadOptions
from gpt2_jax.data.rows import Row, plain


def _paths(data: object) -> list[str]:
    return [os.fsdecode(data)] if isinstance(data, str | os.PathLike) else memory.as_paths(data)


def corpora(data: object, options: ReadOptions) -> list[Corpus]:
    """Returns a corpus for each path that `data` names, or one for data in memory."""
    in_memory = Corpus(memory.NAME, options, [], rows=lambda: memory.rows(data, options))
    return [corpus.locate(path, options) for path in _paths(data)] or [in_memory]


def name_of(data: object) -> str:
    """Returns what a message calls the data."""
    return ", ".join(_paths(data)) or memory.NAME


def input_files(data: object) -> list[Path]:
    """Returns the files that would be read."""
    with notices.kept(shown=False):
        return [file for one in corpora(data, ReadOptions(held_out=True)) for file in one.files]


def open_tables(data: object, options: ReadOptions) -> Iterator[Iterator[Row]]:
    """Yields the rows of each file as they are read, since each file has a layout of its own."""
    return (rows for one in corpora(data, options) for rows in corpus.tables_of(one))


def open_rows(data: object, options: ReadOptions) -> Iterator[Row]:
    """Yields each row's location and its cells as JSON values, in order.

    A text file's rows are its documents, as `text`. See `tables.each` for bad rows.
    """
    for rows in open_tables(data, options):
        each = tables.each(table.laid_out(rows, options)[1], options, lambda cells, _: plain(cells))
        yield from ((where, cells) for where, _, cells in each)
