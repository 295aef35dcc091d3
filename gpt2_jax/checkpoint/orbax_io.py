"""Saves and restores named arrays with Orbax.

The only module that imports it, or relies on what it does not promise: the names of its files,
the characters that it misreads, the text of its errors, and the insides of its NumPy handler.
tests/checkpoint/test_orbax_io.py checks each of these.
"""

import contextlib
import errno
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Sharding

from gpt2_jax.aliases import Json
from gpt2_jax.errors import UserError

AnyArray = jax.Array | np.ndarray
_Hook = Callable[["sys.UnraisableHookArgs"], object]

MANIFEST = "manifest/manifest.json"
COMMIT_MARK = "commit_success.txt"
OWN_FILES = (COMMIT_MARK, "_CHECKPOINT_METADATA", "manifest")  # beside a checkpoint's items
UNFINISHED = r"\.orbax-checkpoint-tmp(-[0-9]+)?"  # a pattern, for the end of a name
_CHUNK_BYTES = 2**25
_SAVE_TIMEOUT = 4 * 3600
_IN_PIECES = {"save_device_host_concurrent_gb": 1, "is_prioritized_key_fn": lambda key: False}


class _Quiet:
    """Keeps Orbax's own reports of a failure off the screen, since we give it in one message.

    Orbax logs each failure with its traceback. It also abandons the coroutines of the other
    arrays, and each of those prints one whenever it is collected. So the process's hook and
    loggers are changed while a call runs, and stay so only after one has failed.
    """

    def __init__(self) -> None:
        self._lock, self._calls = threading.Lock(), 0
        self._hook: _Hook | None = None
        self._earlier_hook: _Hook = sys.__unraisablehook__

    def __enter__(self) -> None:
        with self._lock:
            self._calls += 1
            if self._calls == 1:
                self._earlier_hook = sys.unraisablehook
                sys.unraisablehook = self._hook = partial(_unless_orbax, self._earlier_hook)
                for name in _LOGGERS:
                    logging.getLogger(name).addFilter(_is_not_orbax)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self._calls -= failure is None
            if not self._calls:
                if sys.unraisablehook is self._hook:
                    sys.unraisablehook = self._earlier_hook
                for name in _LOGGERS:
                    logging.getLogger(name).removeFilter(_is_not_orbax)


def _is_not_orbax(record: logging.LogRecord) -> bool:
    if record.name == "asyncio":
        return not re.search("/orbax/|tensorstore_spec", record.getMessage())
    return "orbax" not in record.pathname


def _unless_orbax(report: _Hook, event: "sys.UnraisableHookArgs") -> None:
    frames = traceback.walk_tb(event.exc_traceback)
    # TensorStore finds the loop closed when such a read ends.
    late = event.object is None and str(event.exc_value) == "Event loop is closed"
    if not (late or any("/orbax/" in frame.f_code.co_filename for frame, _ in frames)):
        report(event)


_LOGGERS = ("absl", "asyncio")
_quiet = _Quiet()


# Orbax turns a backslash into a slash, and TensorStore takes only UTF-8. When it saves, Orbax
# finds its own files again by a glob that begins with the path.
_UNREADABLE = re.compile(r"[\\\ud800-\udfff]")
_UNWRITABLE = re.compile(r"[\\\ud800-\udfff[]")
_OS_ERROR = re.compile(r"(?:OS error |os_error_code=')([0-9]+)")
_NO_SERVICE = re.compile(r"\b(UNAVAILABLE|PERMISSION_DENIED|UNAUTHENTICATED|DEADLINE_EXCEEDED):")


def check_path(folder: os.PathLike[str], saving: bool = True) -> None:
    """Refuses a folder in which Orbax would lose its way."""
    if found := (_UNWRITABLE if saving else _UNREADABLE).search(path := os.fspath(folder)):
        what = {"[": "a [", "\\": "a backslash"}.get(found[0], "bytes that are not UTF-8")
        raise UserError(
            f"The path {path.encode(errors='replace').decode()} holds {what}, and Orbax cannot "
            "keep checkpoints in such a place. Choose another folder, or rename this one."
        )


def system_failure(error: BaseException | None) -> str:
    """Returns an error's cause if that lies with the system or the network, and otherwise ""."""
    absent = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, None)
    while error:
        codes = [int(code) for code in _OS_ERROR.findall(str(error))]
        for code in [error.errno] if isinstance(error, OSError) else codes:
            if code not in absent:
                return os.strerror(code or 0)
        if isinstance(error, PermissionError | TimeoutError | ConnectionError):
            return repr(error)
        if _NO_SERVICE.search(str(error)):
            return str(error).split(" [")[0][:300]
        error = error.__cause__
    return ""


def _handler(**options: Any) -> ocp.PyTreeCheckpointHandler:
    # Weights hardly compress, and compressing them holds a second copy in memory.
    return ocp.PyTreeCheckpointHandler(use_compression=False, use_zarr3=True, **options)


def _save_args(arrays: Mapping[str, object]) -> ocp.args.PyTreeSave:
    chunked = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    return ocp.args.PyTreeSave(unflatten_dict(dict(arrays), "/"), unflatten_dict(chunked, "/"))


def start_save(
    folder: epath.Path,
    items: Mapping[str, Mapping[str, jax.Array]],
    manifest: Json,
    in_pieces: bool = False,
) -> Callable[[], None]:
    """Returns, once the arrays may be donated, a function that waits for `folder` to appear.

    With `in_pieces`, the host holds a gigabyte of them at a time, or one larger array. They are
    then free only when all is written.
    """
    check_path(folder)
    items = {name: arrays for name, arrays in items.items() if arrays}
    item, file = MANIFEST.split("/")
    options = _IN_PIECES if in_pieces else {}
    handlers = {name: _handler(**options) for name in items} | {
        item: ocp.JsonCheckpointHandler(file)
    }
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    args = {name: _save_args(arrays) for name, arrays in items.items()}
    args[item] = ocp.args.JsonSave(manifest)
    for name, handler in handlers.items():
        registry.add(name, type(args[name]), handler)
    with contextlib.ExitStack() as saving:
        saving.enter_context(_quiet)
        saver = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(handler_registry=registry), timeout_secs=_SAVE_TIMEOUT
        )
        saver.save(folder, ocp.args.Composite(**args))
        saving.callback(saver.close)
        return (lambda: None) if in_pieces else saving.pop_all().close


class Deferred:
    """Stands for an array that is made only when its turn comes to be written."""

    def __init__(self, make: Callable[[], np.ndarray]) -> None:
        self.make = make


class _DeferredHandler(ocp.type_handlers.NumpyHandler):
    def memory_size(self, values: Sequence[object]) -> list[tuple[int, int]]:
        return [(0, 0)] * len(values)

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        for value, info, arg in zip(values, infos, args, strict=True):
            for write in await super().serialize([value.make().view(_Uncopied)], [info], [arg]):
                write.result()
        return []


class _Uncopied(np.ndarray):
    """Orbax copies an array in case its owner changes it. Nobody else holds this one."""

    def __deepcopy__(self, memo: object) -> Any:
        return np.asarray(self)


def save_one_by_one(folder: epath.Path, arrays: dict[str, Deferred]) -> None:
    """Saves arrays so that only one of them is in memory at a time."""
    check_path(folder)
    registry = ocp.type_handlers.create_type_handler_registry((Deferred, _DeferredHandler()))
    with _quiet, ocp.Checkpointer(_handler(type_handler_registry=registry)) as saver:
        saver.save(folder, _save_args(arrays))


def restore(folder: epath.Path, targets: Mapping[str, Sharding | None]) -> dict[str, AnyArray]:
    """Reads some arrays of an item: to a target's sharding, or to the host for None."""
    check_path(folder, saving=False)
    args = {
        name: ocp.RestoreArgs(np.ndarray) if where is None else ocp.ArrayRestoreArgs(sharding=where)
        for name, where in targets.items()
    }
    wanted = ocp.args.PyTreeRestore(
        unflatten_dict(dict.fromkeys(targets, 0), "/"),
        unflatten_dict(args, "/"),
        partial_restore=True,
    )
    with _quiet:
        return flatten_dict(_handler().restore(folder, args=wanted), sep="/")
