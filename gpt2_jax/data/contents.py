"""Opens each file of a corpus and yields its rows, or the parts of its documents."""

import contextlib
import functools
import itertools
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from gpt2_jax.data import files, streams, tables
from gpt2_jax.data.decoding import Text
from gpt2_jax.data.files import Entry
from gpt2_jax.data.layouts import table
from gpt2_jax.data.layouts.base import Layout
from gpt2_jax.data.notices import notice
from gpt2_jax.data.parts import Part, ReadOptions
from gpt2_jax.data.readers import json_rows, text
from gpt2_jax.data.readers.source import OpenFile, Reader
from gpt2_jax.data.readers.table import READERS
from gpt2_jax.data.rows import Row
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import Tokenizer

# A file that is open, its reader, and how many of the corpus's stored bytes have been read.
Opened = tuple[OpenFile, Reader, Callable[[], int]]


def opened(entries: Iterable[Entry], options: ReadOptions) -> Iterator[Opened]:
    """Yields each non-empty entry, opened. It stays open until the next one is requested."""
    done = 0
    for path, group in itertools.groupby(entries, lambda entry: entry.path):
        with streams.opened(path) as stored:
            size, archive = os.fstat(stored.fileno()).st_size, None
            for entry in group:
                with streams.reported(entry.name), contextlib.ExitStack() as stack:
                    stream = stored
                    if entry.member:
                        archive = archive or zipfile.ZipFile(stored)
                        stream = stack.enter_context(_member(archive, entry))
                    if first := streams.head(stream):
                        source, reader = _unpacked(entry, stream, first, options, stack)
                        yield source, reader, functools.partial(_place, stored, done)
        done += size


def _place(stored: IO[bytes], before: int) -> int:
    return before if stored.closed else before + stored.tell()


def _member(archive: zipfile.ZipFile, entry: Entry) -> IO[bytes]:
    try:
        return archive.open(entry.member)
    except (RuntimeError, KeyError) as error:  # encrypted, or an unsupported compression
        raise UserError(f"Cannot read {entry.name}: {error}. Unpack the archive.") from None


def _unpacked(
    entry: Entry, stream: IO[bytes], first: bytes, options: ReadOptions, stack: contextlib.ExitStack
) -> tuple[OpenFile, Reader]:
    kind = files.format_of(entry.name) or "text"
    suffix = os.path.splitext(entry.name.lower())[1]
    files.refuse_pointer(entry.name, first)
    # The first bytes outrank the name: pandas calls a Parquet file with compressed columns
    # .parquet.gzip. Token files are the exception, since they may begin with any bytes.
    shown = "" if kind in ("bin", "tfrecord") else streams.compression_of(first)
    is_parquet = kind == "parquet" and first.startswith(b"PAR1")
    compression = "" if is_parquet else shown or streams.COMPRESSIONS.get(suffix, "")
    reader, stream = READERS[kind], streams.unpacked(stream, compression)
    if reader.seeks and (compression or entry.member):
        stream = stack.enter_context(streams.seekable(stream))
    source = OpenFile(entry.name, stream, options)
    if kind == "text":
        if len(options.names) > 1:
            reader = READERS["tsv"]
        elif files.is_script(entry.name) and json_rows.is_assignment(source):
            reader = Reader((), json_rows.read_assignment)
    return source, reader


def rows(source: OpenFile, reader: Reader) -> Iterator[Row]:
    """Yields the rows of a file. A text file gives one row per document."""
    options = source.options
    with streams.reported(source.name):
        if reader.ids:
            raise UserError(f"{source.name} holds ids, and no rows. Give a table or a text file.")
        if reader.rows:
            yield from reader.rows(source)
        else:
            column = "".join(options.names) or "text"
            yield from text.as_rows(_text(source, in_rows=True), column, source.name)


def parts(
    source: OpenFile,
    reader: Reader,
    tokenizer: Tokenizer | None,
    chosen: Callable[[Layout], object],
    by: table.ChooseLayout = table.choose,
) -> Iterator[Part]:
    """Yields the parts of a file's documents, and calls `chosen` with a table's layout."""
    name, _, options = source
    skips_lines = options.skip_bad_rows and options.documents != "file"
    if not reader.rows:
        _check_without_columns(source)
    with streams.reported(name):
        if reader.ids and not options.template:
            if tokenizer is None:
                raise UserError(f"{name} holds ids. To learn a vocabulary, give the text instead.")
            yield from reader.ids(source, tokenizer)
        elif reader.rows or options.template or skips_lines and not options.column:
            yield from tables.parts(name, rows(source, reader), options, tokenizer, chosen, by)
        else:
            yield from _text(source, in_rows=False)


def _check_without_columns(source: OpenFile) -> None:
    name, _, options = source
    if options.prompt_column:
        raise UserError(
            f"{name} has no columns, so data.prompt_column cannot apply. Unset it, or give a table."
        )
    if options.column and options.column.casefold() not in ("text", *options.names):
        notice(
            f"{name} has no columns, so data.column={options.column} does not apply, and all of "
            "it is read. For a table, end its name in .csv, .tsv or .jsonl.",
            topic="no columns",
        )


def _text(source: OpenFile, in_rows: bool) -> Iterator[Part]:
    with Text(source.name, source.stream, source.options, in_rows) as characters:
        blocks = iter(functools.partial(characters.read, text.BLOCK), "")
        yield from text.split(blocks, source.options.documents, source.name)
