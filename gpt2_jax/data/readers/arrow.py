"""Reads Arrow files and streams, as `datasets` saves them. The Parquet reader shares this code."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from gpt2_jax.data import streams, templates
from gpt2_jax.data.readers import headers
from gpt2_jax.data.readers.source import OpenFile
from gpt2_jax.data.rows import Row, matching

if TYPE_CHECKING:  # slow to import, and most corpora do not need it
    import pyarrow

BATCH = 256


def read(source: OpenFile) -> Iterator[Row]:
    import pyarrow.ipc

    with reported(source.name):
        if streams.head(source.stream, 6) == b"ARROW1":
            file = pyarrow.ipc.open_file(source.stream)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            file = batches = pyarrow.ipc.open_stream(source.stream)
        names = useful_columns(file.schema, source)
        yield from numbered((_whole(batch).select(names) for batch in batches), source.name)


def _whole(batch: "pyarrow.RecordBatch") -> "pyarrow.RecordBatch":
    """Returns the batch after validating it, since Arrow trusts a damaged file's offsets."""
    batch.validate(full=True)
    return batch


@contextlib.contextmanager
def reported(name: str) -> Iterator[None]:
    """Turns Arrow's errors into a UserError that calls the file damaged."""
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise streams.damaged(name, error) from error


def useful_columns(schema: "pyarrow.Schema", source: OpenFile) -> list[str]:
    """Returns the columns to read, less pandas' index and unrequested media or embeddings."""
    headers.check_repeats(schema.names, source.options, source.name)
    asked = [name.split(".")[0] for name in templates.named_fields(source.options)]
    return [
        field.name
        for field in schema
        if not field.name.startswith("__index_level")
        and schema.names.count(field.name) == 1
        and (matching(asked, field.name) or not _is_media(field.type))
    ]


def _is_media(kind: "pyarrow.DataType") -> bool:
    from pyarrow import types

    inner = [kind.field(i).type for i in range(kind.num_fields)]
    if types.is_struct(kind):
        return any(types.is_binary(one) or types.is_large_binary(one) for one in inner)
    return any(types.is_floating(one) or types.is_list(one) and _is_media(one) for one in inner)


def numbered(batches: Iterable["pyarrow.RecordBatch"], name: str) -> Iterator[Row]:
    rows = (row for batch in batches for row in table_rows(batch))
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def table_rows(table: "pyarrow.Table | pyarrow.RecordBatch") -> Iterator[dict[str, Any]]:
    names = table.column_names
    for start in range(0, table.num_rows, BATCH):
        columns = [_cells(column) for column in table.slice(start, BATCH).columns]
        yield from (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _cells(column: "pyarrow.Array") -> list[Any]:
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):
        return [_cell(scalar) for scalar in column]


def _cell(scalar: "pyarrow.Scalar") -> Any:
    """Returns a cell's value, or its bytes or None if Python cannot hold it.

    Such a cell must spoil neither its column nor the file.
    """
    try:
        return scalar.as_py()
    except UnicodeDecodeError as error:
        return bytes(error.object)
    except (ValueError, OverflowError):  # such as a time in nanoseconds
        return None
