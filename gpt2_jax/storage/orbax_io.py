"""Named arrays in and out of Orbax. The only module that imports it."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

MANIFEST = "manifest/manifest.json"
COMMIT_MARK = "commit_success.txt"
OWN_FILES = (COMMIT_MARK, "_CHECKPOINT_METADATA", "manifest")  # beside a checkpoint's items
UNFINISHED = r"\.orbax-checkpoint-tmp(-[0-9]+)?"  # a pattern, for the end of a name
_CHUNK_BYTES = 2**25
_SAVE_TIMEOUT = 4 * 3600

# We report failures ourselves, in one message; Orbax would log each with its traceback.
logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)


def _handler(**options: Any) -> Any:
    # Weights hardly compress, and compressing them holds a second copy in memory.
    return ocp.PyTreeCheckpointHandler(use_compression=False, use_zarr3=True, **options)


def _save_args(arrays: dict[str, Any]) -> Any:
    chunked = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    return ocp.args.PyTreeSave(unflatten_dict(arrays, "/"), unflatten_dict(chunked, "/"))


def start_save(
    folder: epath.Path, items: dict[str, dict[str, Any]], manifest: dict[str, Any]
) -> Callable[[], None]:
    """Returns, once the arrays may be donated, a function that waits for `folder` to appear."""
    items = {name: arrays for name, arrays in items.items() if arrays}
    item, file = MANIFEST.split("/")
    handlers = {name: _handler() for name in items} | {item: ocp.JsonCheckpointHandler(file)}
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    args = {name: _save_args(arrays) for name, arrays in items.items()}
    args[item] = ocp.args.JsonSave(manifest)
    for name, handler in handlers.items():
        registry.add(name, type(args[name]), handler)
    saver = ocp.AsyncCheckpointer(
        ocp.CompositeCheckpointHandler(handler_registry=registry), timeout_secs=_SAVE_TIMEOUT
    )
    saver.save(folder, ocp.args.Composite(**args))
    return saver.close


class Deferred:
    """An array that is made only when its turn comes to be written."""

    def __init__(self, make: Callable[[], np.ndarray]) -> None:
        self.make = make


class _DeferredHandler(ocp.type_handlers.NumpyHandler):
    def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
        return [(0, 0)] * len(values)

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        for value, info, arg in zip(values, infos, args, strict=True):
            for write in await super().serialize([value.make().view(_Uncopied)], [info], [arg]):
                write.result()
        return []


class _Uncopied(np.ndarray):
    """Orbax copies an array in case its owner changes it. Nobody else holds this one."""

    def __deepcopy__(self, memo: Any) -> Any:
        return np.asarray(self)


def save_one_by_one(folder: epath.Path, arrays: dict[str, Deferred]) -> None:
    registry = ocp.type_handlers.create_type_handler_registry((Deferred, _DeferredHandler()))
    with ocp.Checkpointer(_handler(type_handler_registry=registry)) as saver:
        saver.save(folder, _save_args(arrays))


def restore(folder: epath.Path, targets: dict[str, Any]) -> dict[str, Any]:
    """Reads some arrays of an item: to a target's sharding, or to the host for None."""
    args = {
        name: ocp.RestoreArgs(np.ndarray) if where is None else ocp.ArrayRestoreArgs(sharding=where)
        for name, where in targets.items()
    }
    wanted = ocp.args.PyTreeRestore(
        unflatten_dict(dict.fromkeys(targets, 0), "/"),
        unflatten_dict(args, "/"),
        partial_restore=True,
    )
    return flatten_dict(_handler().restore(folder, args=wanted), sep="/")
