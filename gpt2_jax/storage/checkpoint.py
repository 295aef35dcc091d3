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
from gpt2_jax.storage import atomic, checksums, files, orbax_io, records

Manifest = dict[str, Any]  # ["tensors"][item][name] holds dtype, shape and checksums

ITEMS = ("weights", "optimizer")
_NAMES = {*ITEMS, *orbax_io.OWN_FILES}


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


def is_committed(folder: epath.Path) -> bool:
    """Whether a folder with a step's name is a checkpoint, whole or damaged."""
    if files.is_remote(folder):  # it has its name from the first byte on
        return files.exists(folder / orbax_io.COMMIT_MARK)
    inside = files.names(folder)
    return bool(_NAMES.intersection(inside)) if inside else files.is_folder(folder)


def is_ours(folder: epath.Path) -> bool:
    """Whether it is no link, and holds nothing but a checkpoint's parts."""
    parts = {name.split(".orbax-")[0] for name in files.names(folder)}
    return parts <= _NAMES and not files.is_link(folder)


def remove(folder: epath.Path) -> None:
    """It stops being a checkpoint at once, so that a kill leaves no half of one."""
    if files.is_remote(folder):
        files.discard(folder / orbax_io.COMMIT_MARK)
    else:
        folder = folder.rename(folder.parent / atomic.partial_name(folder.name))
    files.discard(folder)


def commit_or_remove(folder: epath.Path) -> None:
    """Settles what a kill left in a bucket, where only a mark tells that a save has ended."""
    if is_committed(folder) or not is_ours(folder):
        return
    try:
        verify(folder)
    except Damaged:
        files.discard(folder)
    else:
        records.write_bytes(folder / orbax_io.COMMIT_MARK, b"Verified.")
