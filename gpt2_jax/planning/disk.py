"""Counts the room that a run's checkpoints need in its folder and in its backup."""

import functools
import math
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import jax

from gpt2_jax import hosts
from gpt2_jax.checkpoint import atomic, files
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.config.keys import Config
from gpt2_jax.step.state import StepConfig, abstract_state, saved_tensors

_MARGIN = 1.05  # for logs, samples and the file system's own records


class Folder(NamedTuple):
    """Describes a folder that checkpoints go to."""

    path: str
    free: int  # bytes
    held: int = 0  # the run's checkpoints that are there already


class Disk(NamedTuple):
    """Describes where a run saves. A folder is None if there is none, or its room is not known."""

    run: Folder | None = None
    backup: Folder | None = None
    shared: bool = False  # whether the two take from the same free room
    done: int = 0  # the updates that are saved

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Disk":
        """Rebuilds a `Disk` that has been through JSON."""
        run, backup, shared, done = fields
        return cls(run and Folder(*run), backup and Folder(*backup), shared, done)


class Need(NamedTuple):
    """Holds the bytes that a run will add to one disk, and those that are free there."""

    path: str
    size: int
    free: int


def found(
    run: RunFolder | None, backup: RunFolder | None, done: int = 0, anew: bool = False
) -> Disk:
    """Looks at the folders, which need not exist yet. All hosts must call this together.

    With `anew` their checkpoints are to be set aside, so the run will not reuse their room.
    """
    folders: list[Folder | None] = []
    volumes = []
    for folder in (run, backup):
        if folder is None or files.is_remote(folder.path):
            folders.append(None)
            continue
        path = Path(folder.path)
        with atomic.writing(path):
            nearest = next(place for place in (path, *path.parents) if place.exists())
            free, held = shutil.disk_usage(nearest).free, 0 if anew else len(folder.steps())
            volumes.append(nearest.stat().st_dev)
        mib, held = (-least for least in _largest(-min(free >> 20, 2**30), -held))
        folders.append(
            Folder(str(path), mib << 20 if jax.distributed.is_initialized() else free, held)
        )
    shared, done = _largest(len(set(volumes)) < len(volumes), done)
    return Disk(folders[0], folders[1], bool(shared), done)


def _largest(*values: int) -> list[int]:
    """Every host must come to the same plan. One that is alone opens no device to find that out."""
    return hosts.largest(*values) if jax.distributed.is_initialized() else list(values)


def checkpoint_bytes(step_config: StepConfig) -> int:
    """Returns the bytes of one checkpoint."""
    state = abstract_state(step_config)
    saved = jax.eval_shape(functools.partial(saved_tensors, step_config), state)
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(saved))


def validates(config: Config) -> bool:
    """Returns whether the config asks for validation, which adds a best checkpoint."""
    return bool(
        config.train.eval_every and (config.data.validation or config.data.validation_fraction)
    )


def copies(config: Config, disk: Disk) -> tuple[int, int]:
    """Returns the most checkpoints that the run's folder and its backup hold at once."""
    train, best = config.train, validates(config)
    saves = math.inf  # a plan without data may not know the run's length
    if train.steps:
        bests = best and bool(train.save_every or train.patience)
        intervals = filter(None, (train.save_every, train.eval_every * bests))
        later = sum(max(train.steps - disk.done - 1, 0) // interval for interval in intervals)
        saves = (max(disk.run.held if disk.run else 0, 1) if disk.done else best) + later + 1
    # Beside the newest and the best, one is being written, and one may wait for its backup.
    here = train.keep_checkpoints + best + 1 + bool(train.backup_dir)
    return int(min(saves, here)), int(min(saves, 1 + best + 1))


def needs(config: Config, disk: Disk, size: int) -> list[Need]:
    """Returns the need on each disk whose room is known, for checkpoints of `size` bytes."""
    each = [
        Need(folder.path, int(_MARGIN * size * max(1, count - folder.held)), folder.free)
        for folder, count in zip((disk.run, disk.backup), copies(config, disk), strict=True)
        if folder
    ]
    if disk.shared:
        run, backup = each
        return [Need(f"{run.path} and {backup.path}", run.size + backup.size, run.free)]
    return each


def fits(each: list[Need]) -> bool:
    """Returns whether every disk has the room that is needed."""
    return all(need.size <= need.free for need in each)
