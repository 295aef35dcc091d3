"""The safetensors container, one tensor at a time."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors

from gpt2_jax.weights.containers.stored import DTYPES, Stored
from gpt2_jax.weights.files import File, reading

_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_NAMES = {code: name for name, code in _CODES.items()}
_ALIGNMENT = 64


def index(file: File) -> dict[str, Stored]:
    """Checks the header against the file's size. Unlike mapping, pread keeps nothing resident."""
    with _errors_of(file):
        handle = safetensors.safe_open(file.path, "np", backend="pread")

    def read(name: str) -> np.ndarray:
        with _errors_of(file):
            return handle.get_tensor(name)

    def stored(name: str) -> Stored:
        entry = handle.get_slice(name)
        dtype = _NAMES.get(entry.get_dtype(), entry.get_dtype())
        return Stored(file.label, tuple(entry.get_shape()), dtype, lambda: read(name))

    return {name: stored(name) for name in handle.keys()}  # noqa: SIM118, it is not a dict


@contextlib.contextmanager
def _errors_of(file: File) -> Iterator[None]:
    try:
        with reading(file.label):
            yield
    except safetensors.SafetensorError as error:
        raise file.damaged(f"is cut short or damaged ({error})") from None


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
            entries[name] = (_CODES[tensor.dtype.name], dims, end, end + tensor.nbytes)
            end += file.write(tensor.tobytes())
        file.seek(0)
        file.write(room.to_bytes(8, "little") + _header(entries).ljust(room))
    return {DTYPES[_NAMES[code]] for code, *_ in entries.values()}


def _header(entries: Mapping[str, tuple[str, tuple[int, ...], int, int]]) -> bytes:
    tensors = {
        name: {"dtype": code, "shape": dims, "data_offsets": offsets}
        for name, (code, dims, *offsets) in entries.items()
    }
    return json.dumps({"__metadata__": {"format": "pt"}, **tensors}).encode()
