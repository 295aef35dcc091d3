"""Reads Parquet files, a few rows at a time."""

from collections.abc import Iterator

from gpt2_jax.data.readers import arrow
from gpt2_jax.data.readers.source import OpenFile
from gpt2_jax.data.rows import Row


def read(source: OpenFile) -> Iterator[Row]:
    import pyarrow.parquet  # slow to import, and most corpora do not need it

    with arrow.reported(source.name):
        table = pyarrow.parquet.ParquetFile(source.stream, buffer_size=1 << 20, pre_buffer=False)
        names = arrow.useful_columns(table.schema_arrow, source)
        yield from arrow.numbered(table.iter_batches(arrow.BATCH, columns=names), source.name)
