"""Rounds tensors to the precision of an export."""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from gpt2_jax.errors import UserError
from gpt2_jax.weights.containers.stored import DTYPES
from gpt2_jax.weights.source import ReadTensor, Source


def cast(source: Source, dtype: str | None) -> Source:
    """Returns the same model with every tensor in `dtype`. None keeps what is stored."""
    if dtype is None:
        return source

    @contextlib.contextmanager
    def opened() -> Iterator[ReadTensor]:
        with source.open() as read:
            yield lambda name: rounded(name, read(name), dtype)

    return dataclasses.replace(source, open=opened)


def rounded(name: str, tensor: np.ndarray, dtype: str) -> np.ndarray:
    """Returns the tensor in `dtype`, or refuses values that float16 cannot hold."""
    with np.errstate(over="ignore"):
        result = tensor.astype(DTYPES[dtype], copy=False)
    if dtype == "float16" and (np.isinf(result) & np.isfinite(tensor)).any():
        raise UserError(f"{name} has values too large for float16. Choose float32.")
    return result
