"""One checkpoint: items of named tensors, and a manifest with a checksum for each."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from gpt2_jax import hosts
from gpt2_jax.errors import Damaged, Diverged
from gpt2_jax.model.shape import is_stacked
from gpt2_jax.storage import checksums, orbax_io, records

Manifest = dict[str, Any]  # ["tensors"][item][name] holds dtype, shape and checksums


def _entry(tensor: Any, sums: list[int]) -> dict[str, Any]:
    return {"dtype": tensor.dtype.name, "shape": list(tensor.shape), "checksums": sums}


def host_entry(name: str, tensor: np.ndarray) -> dict[str, Any]:
    layers = list(tensor) if is_stacked(name) else [tensor]
    return _entry(tensor, [checksums.on_host(np.asarray(layer)) for layer in layers])


def _device_entry(name: str, tensor: jax.Array) -> tuple[dict[str, Any], bool]:
    if tensor.is_fully_replicated and tensor.size < 2**20:  # not worth compiling for
        small = np.asarray(tensor)
        return host_entry(name, small), bool(np.isfinite(small).all())
    sums, finite = checksums.on_device(tensor, is_stacked(name))
    return _entry(tensor, np.asarray(sums).tolist()), bool(finite)


def start_save(
    folder: epath.Path, items: dict[str, dict[str, jax.Array]], facts: dict[str, Any]
) -> Callable[[], None]:
    """Saves in the background. Returns a function that waits until `folder` is whole."""
    tensors: dict[str, dict[str, Any]] = {item: {} for item in items}
    for item, arrays in items.items():
        for name, tensor in arrays.items():
            tensors[item][name], finite = _device_entry(name, tensor)
            if not finite:
                raise Diverged(f"{name} is no longer finite, so it was not saved")
    return orbax_io.start_save(folder, items, records.sealed(facts | {"tensors": tensors}))


def manifest(folder: epath.Path) -> Manifest:
    return records.read(folder / orbax_io.MANIFEST)


@contextlib.contextmanager
def _reading(folder: epath.Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax raises a bare Exception for a file cut short
        raise Damaged(f"a file in {folder} is missing, cut short or corrupt") from error


def _compare(folder: epath.Path, name: str, found: dict, expected: dict) -> None:
    if found != expected:
        raise Damaged(f"{name} in {folder} fails its checksum")


def load(folder: epath.Path, item: str, where: dict[str, Any]) -> dict[str, jax.Array]:
    """Reads tensors straight to their shardings, and verifies them there."""
    expected = manifest(folder)["tensors"][item]

    def restore() -> dict[str, jax.Array]:
        with _reading(folder / item):
            return orbax_io.restore(folder / item, where)

    tensors = hosts.together(restore, Damaged)
    for name, tensor in tensors.items():
        _compare(folder / item, name, _device_entry(name, tensor)[0], expected[name])
    return tensors


def read(folder: epath.Path, item: str, name: str) -> np.ndarray:
    """Reads and verifies one tensor, without a device."""
    expected = manifest(folder)["tensors"][item][name]
    with _reading(folder / item):
        tensor = np.asarray(orbax_io.restore(folder / item, {name: None})[name])
    _compare(folder / item, name, host_entry(name, tensor), expected)
    return tensor


def verify(folder: epath.Path, items: tuple[str, ...] = ("weights", "optimizer")) -> None:
    tensors = manifest(folder)["tensors"]
    for item in items:
        for name in tensors[item]:
            read(folder, item, name)
