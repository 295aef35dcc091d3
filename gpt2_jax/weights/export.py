"""Writes any Source as a self-contained folder."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

from gpt2_jax.errors import UserError
from gpt2_jax.storage import atomic
from gpt2_jax.weights.formats import huggingface, native, openai
from gpt2_jax.weights.source import ReadTensor, Source

FORMATS = ("openai", "huggingface", "orbax")
DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}


def export(
    source: Source, output: Path, format: str, dtype: str | None = None, overwrite: bool = False
) -> None:
    """`dtype=None` keeps what is stored. The folder appears whole or not at all."""
    _check_format(format, dtype)
    output = output.expanduser()
    _check_output(source, output, overwrite)
    source.tokenizer()  # fails sooner than the weights would arrive
    if dtype:
        source = _cast(source, dtype)
    with atomic.new_folder(output) as folder:
        if format == "openai":
            openai.write(source, folder)
        elif format == "huggingface":
            huggingface.write(source, folder)
        else:
            native.write(source, folder, dtype)
        _check_output(source, output, overwrite)  # files may have come meanwhile


def _check_format(format: str, dtype: str | None) -> None:
    if format not in FORMATS:
        raise UserError(f"There is no format {format!r}. Choose from: {', '.join(FORMATS)}.")
    if dtype is not None and dtype not in DTYPES:
        raise UserError(f"There is no dtype {dtype!r}. Choose from: {', '.join(DTYPES)}.")
    if format == "openai" and dtype not in (None, "float32"):
        raise UserError(
            f"OpenAI's format is float32: its tools cannot load {dtype}. Leave the dtype out."
        )


def _check_output(source: Source, output: Path, overwrite: bool) -> None:
    if output.parts[:1] == ("gs:",):
        raise UserError("An export is written to a local folder. Copy it to the bucket from there.")
    with atomic.writing(output):
        target = output.resolve()
        if Path.cwd().is_relative_to(target):
            raise UserError(
                f"{output} is, or holds, the current folder. Name a new folder as the output."
            )
        if not target.exists():
            return
        if not target.is_dir():
            raise UserError(f"{output} is a file. Name a new folder as the output.")
        if not any(target.iterdir()):
            return
        if Path(source.name).resolve().is_relative_to(target):
            raise UserError(f"{output} holds the model being read. Name another output folder.")
    if not overwrite:
        raise UserError(
            f"{output} is not empty. Name another folder, or replace all that is in it with "
            "--overwrite (in Python, overwrite=True)."
        )


def _cast(source: Source, dtype: str) -> Source:
    @contextlib.contextmanager
    def opened() -> Iterator[ReadTensor]:
        with source.open() as read:
            yield functools.partial(_read_as, read, dtype)

    return dataclasses.replace(source, open=opened)


def _read_as(read: ReadTensor, dtype: str, name: str) -> np.ndarray:
    tensor = read(name)
    with np.errstate(over="ignore"):
        result = tensor.astype(DTYPES[dtype], copy=False)
    if dtype == "float16" and (np.isinf(result) & np.isfinite(tensor)).any():
        raise UserError(f"{name} has values too large for float16. Choose bfloat16 or float32.")
    return result
