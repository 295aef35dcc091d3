"""`tfds:NAME[:SPLIT]`, through TensorFlow Datasets. Reading needs no TensorFlow."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpt2_jax.data import files
from gpt2_jax.data.parts import Options
from gpt2_jax.data.readers import parquet, tfrecord
from gpt2_jax.data.rows import Row, columns
from gpt2_jax.errors import UserError, notice

PREFIX = "tfds:"


class Found(NamedTuple):
    files: list[Path]
    identity: str  # which examples of those files
    rows: Callable[[], Iterator[Row]]


def locate(path: str, options: Options) -> Found:
    # A version, as in NAME:1.0.0, starts with a digit. A split starts with a letter.
    name, *asked = re.split(r":(?=[A-Za-z])", path.removeprefix(PREFIX), maxsplit=1)
    with _reported(path):
        builder = _prepared(name)
        split = asked[0] if asked else _usual_split(path, list(builder.info.splits), options)
        shards = builder.info.splits[split].file_instructions
    identity = str([(shard.skip, shard.take) for shard in shards])

    def rows() -> Iterator[Row]:
        with _reported(path):
            names = columns(list(builder.info.features.keys()), options, path)
            for number, example in enumerate(_examples(builder, split, shards), 1):
                yield f"{path}, row {number}", {name: _plain(example[name]) for name in names}

    return Found([Path(shard.filename) for shard in shards], identity, rows)


@contextlib.contextmanager
def _reported(path: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a builder's own code may raise anything
        lines = str(error).strip().splitlines() or [repr(error)]
        reason = " ".join([lines[0][:300], *(line for line in lines if "Did you mean" in line)])
        raise UserError(
            f"Cannot read {path}: {reason} Check the name and the split (tfds:NAME:SPLIT), the "
            "network, and TFDS_DATA_DIR if it is prepared already."
        ) from error


def _prepared(name: str) -> Any:
    import tensorflow_datasets as tfds  # takes seconds

    with contextlib.suppress(tfds.core.DatasetNotFoundError):
        return tfds.core.read_only_builder.builder_from_files(name)
    # Parquet is the one format that it writes without TensorFlow on every system.
    builder = tfds.builder(name, file_format="parquet")
    notice(f"Downloading and preparing {name} in {builder.data_dir}.")
    builder.download_and_prepare()
    return builder


def _usual_split(path: str, splits: list[str], options: Options) -> str:
    usual = ("validation", "test", "train") if options.held_out else ("train",)
    for name in usual:
        if name in splits:
            notice(f"{path}: reading its {name!r} split.")
            return name
    raise UserError(f"{path} has the splits {', '.join(splits)}. Choose one, as {path}:SPLIT.")


def _examples(builder: Any, split: str, shards: list[Any]) -> Iterator[dict[str, Any]]:
    kind = builder.info.file_format.value if builder.info.file_format else "tfrecord"
    # TFDS reads TFRecords only through TensorFlow, and ignores a slice of a Parquet split.
    if kind not in ("tfrecord", "parquet"):
        yield from builder.as_data_source(split)
        return
    for shard in shards:
        file = Path(shard.filename)
        with files.opened(file) as stream:
            if kind == "tfrecord":
                records = (record for _, record in tfrecord.records(file, stream))
            else:
                records = (row["data"] for _, row in parquet.read(file, stream, Options()))
            for record in itertools.islice(records, shard.skip, shard.skip + shard.take):
                yield builder.info.features.deserialize_example_np(record)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value
