"""Rounds tensors to the precision of an export."""

import numpy as np

from gpt2_jax.errors import UserError
from gpt2_jax.weights.containers.stored import DTYPES
from gpt2_jax.weights.source import Source


def cast(source: Source, dtype: str | None) -> Source:
    """Returns the same model with every tensor in `dtype`. None keeps what is stored."""
    if dtype is None:
        return source

    return source.mapped(lambda read, name: rounded(name, read(name), dtype))


def rounded(name: str, tensor: np.ndarray, dtype: str) -> np.ndarray:
    """Returns the tensor in `dtype`, or refuses values that float16 cannot hold."""
    with np.errstate(over="ignore"):
        result = tensor.astype(DTYPES[dtype], copy=False)
    if dtype == "float16" and (np.isinf(result) & np.isfinite(tensor)).any():
        raise UserError(f"{name} has values too large for float16. Choose float32.")
    return result
