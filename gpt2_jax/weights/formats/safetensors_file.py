"""The safetensors container, one tensor at a time."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from gpt2_jax.weights.files import File, reading

DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_ALIGNMENT = 64


@contextlib.contextmanager
def errors_of(path: Path) -> Iterator[None]:
    try:
        with reading(path):
            yield
    except safetensors.SafetensorError as error:
        raise File.at(path).damaged(f"is cut short or damaged ({error})") from None


def open_file(path: Path) -> Any:
    """Checks the header against the file's size. Unlike mapping, pread keeps nothing resident."""
    with errors_of(path):
        return safetensors.safe_open(path, "np", backend="pread")


def write(
    path: Path, shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], np.ndarray]
) -> set[np.dtype]:
    """Returns the dtypes written. The library's writer would need all tensors at once."""
    # A dtype is known only when its tensor is read, so the header comes last, in room kept for it.
    most = 4 * sum(map(math.prod, shapes.values()))
    longest = _header({name: ("BF16", dims, most, most) for name, dims in shapes.items()})
    room = len(longest) + -(8 + len(longest)) % _ALIGNMENT
    entries, end = {}, 0
    with open(path, "wb") as file:
        file.seek(8 + room)
        for name, dims in shapes.items():
            tensor = read(name)
            entries[name] = (_CODES[tensor.dtype], dims, end, end + tensor.nbytes)
            end += file.write(tensor.tobytes())
        file.seek(0)
        file.write(room.to_bytes(8, "little") + _header(entries).ljust(room))
    return {DTYPES[code] for code, *_ in entries.values()}


def _header(entries: Mapping[str, tuple[str, tuple[int, ...], int, int]]) -> bytes:
    tensors = {
        name: {"dtype": code, "shape": dims, "data_offsets": offsets}
        for name, (code, dims, *offsets) in entries.items()
    }
    return json.dumps({"__metadata__": {"format": "pt"}, **tensors}).encode()
