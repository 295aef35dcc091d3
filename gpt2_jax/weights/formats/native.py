"""Our own format as a SOURCE: a run, one of its checkpoints, its best one, or an export."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from gpt2_jax.errors import Damaged, UserError, notice
from gpt2_jax.model.shape import Shape, is_stacked, layer_name, split_name, stacked_shapes
from gpt2_jax.storage import checkpoint, orbax_io, records, run_folder
from gpt2_jax.storage.run_folder import RunFolder
from gpt2_jax.weights.source import ReadTensor, Source

EXPORT_RECORD = "export.json"


def _run_of(path: epath.Path) -> RunFolder | None:
    if path.name == "best" and RunFolder(path.parent).exists():
        return RunFolder(path.parent)
    run = RunFolder(path.parent.parent if path.parent.name == "checkpoints" else path)
    return next((run for run in (RunFolder(path), run) if run.exists()), None)


def recognizes(path: Path | str) -> bool:
    folder = records.locate(path)
    return (folder / EXPORT_RECORD).exists() or _run_of(folder) is not None


def read(path: Path | str) -> Source:
    folder = records.locate(path)
    run = None if (folder / EXPORT_RECORD).exists() else _run_of(folder)
    record = run.record() if run else run_folder.read_record(folder / EXPORT_RECORD)
    home = run.path if run else folder
    return Source(
        name=str(path),
        shape=Shape.from_record(record["shape"]),
        tokenizer=functools.cache(lambda: run_folder.read_tokenizer(home, record["tokenizer"])),
        open=functools.partial(_open, _candidates(run, folder) if run else [folder]),
        template=record["template"],
    )


def _candidates(run: RunFolder, path: epath.Path) -> list[epath.Path]:
    """The checkpoints that `path` may mean, in the order to try them."""
    steps = run.steps()
    if not steps:
        raise UserError(f"{run.path} has no checkpoint yet. Let its training reach a save.")
    if path == run.path:
        return [run.checkpoint(step) for step in steps]
    if path.name == "best":
        if (best := run.best()) is None:
            raise UserError(f"No checkpoint of {run.path} has a validation loss. Leave /best off.")
        return [run.checkpoint(best)]
    if path.name not in map(str, steps):
        raise UserError(f"There is no checkpoint {path}. Saved steps: {steps}.")
    return [path]


def _first_whole(candidates: list[epath.Path]) -> epath.Path:
    for folder in candidates[:-1]:  # the last has nothing to fall back on; reading verifies it
        try:
            checkpoint.verify(folder, ("weights",))
            return folder
        except Damaged as error:
            notice(f"Checkpoint {folder.name} is damaged: {error}. Using the one before.")
    return candidates[-1]


@contextlib.contextmanager
def _open(candidates: list[epath.Path]) -> Iterator[ReadTensor]:
    folder = _first_whole(candidates)
    held: dict[str, np.ndarray] = {}

    def read_tensor(name: str) -> np.ndarray:
        stack, layer = split_name(name)
        if stack not in held:
            held.clear()
            try:
                held[stack] = checkpoint.read(folder, "weights", stack)
            except Damaged as error:
                raise Damaged(f"Cannot load the model: {error}. Use another copy.") from error
        return held[stack] if layer is None else held[stack][layer].copy()

    try:
        yield read_tensor
    finally:
        held.clear()


def describe(source: Source) -> dict[str, Any]:
    """What a run's and an export's records say of the model."""
    return {
        "shape": source.shape.to_record(),
        "tokenizer": source.tokenizer().fingerprint,
        "template": source.template,
    }


def write(source: Source, folder: Path, dtype: str | None) -> None:
    home, entries = records.locate(folder), {}

    def stack(read: ReadTensor, name: str, dims: tuple[int, ...]) -> np.ndarray:
        names = [layer_name(name, i) for i in range(dims[0])] if is_stacked(name) else [name]
        first = read(names[0])
        layers = np.empty((len(names), *first.shape), jnp.dtype(dtype or first.dtype))
        for layer, tensor in enumerate(names):
            layers[layer] = read(tensor) if layer else first
        entries[name] = checkpoint.host_entry(name, layers.reshape(dims))
        return layers.reshape(dims)

    with source.open() as read_tensor:
        arrays = {
            name: orbax_io.Deferred(functools.partial(stack, read_tensor, name, dims))
            for name, dims in stacked_shapes(source.shape).items()
        }
        orbax_io.save_one_by_one(home / "weights", arrays)
    records.write(home / orbax_io.MANIFEST, {"tensors": {"weights": entries}})
    run_folder.write_tokenizer(home, source.tokenizer())
    records.write(home / EXPORT_RECORD, describe(source))
