"""Parquet files, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

from gpt2_jax.data.files import damaged
from gpt2_jax.data.parts import Options
from gpt2_jax.data.rows import Row, columns


def read(file: Path, stream: IO[bytes], options: Options) -> Iterator[Row]:
    import pyarrow.parquet  # slow to import, and most corpora do not need it

    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        names = [name for name in table.schema_arrow.names if not name.startswith("__index_level")]
        batches = table.iter_batches(256, columns=columns(names, options, str(file)))
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{file}, row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise damaged(file, error) from error
