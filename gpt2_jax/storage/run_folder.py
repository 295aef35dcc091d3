"""Where things are in a run folder, and which checkpoints it keeps. See docs/format.md."""

import contextlib
import itertools
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from etils import epath

from gpt2_jax import tokenizer as tokenizers
from gpt2_jax.errors import Damaged, UserError
from gpt2_jax.storage import atomic, checkpoint, orbax_io, records
from gpt2_jax.tokenizer import Tokenizer

RECORD = "run.json"


class RunFolder:
    def __init__(self, path: Any) -> None:
        self.path = records.locate(path)
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples"
        self.events = self.path / "tensorboard"
        self.plot = self.path / "loss.png"

    def exists(self) -> bool:
        return (self.path / RECORD).exists()

    def record(self) -> dict[str, Any]:
        return read_record(self.path / RECORD)

    def checkpoint(self, step: int) -> epath.Path:
        return self.checkpoints / str(step)

    def steps(self) -> list[int]:
        """The saved steps, newest first."""
        names = [p.name for p in self.checkpoints.iterdir()] if self.checkpoints.exists() else []
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def val_losses(self, validation: str) -> dict[int, float]:
        """Of the saved steps that were measured on the held-out data `validation`."""
        losses = {}
        for step in self.steps():
            with contextlib.suppress(Damaged):
                facts = checkpoint.manifest(self.checkpoint(step))
                if facts["val_loss"] is not None and facts["validation"] == validation:
                    losses[step] = facts["val_loss"]
        return losses

    def best(self) -> int | None:
        losses = self.val_losses(self.record()["validation"])
        return min(losses, key=lambda step: (losses[step], step), default=None)

    def prune(self, newest: int, spare: Collection[int]) -> None:
        best = self.best()
        for step in self.steps()[newest:]:
            if step != best and step not in spare:
                self.remove(step)

    def remove(self, step: int) -> None:
        path = self.checkpoint(step)
        if not records.is_remote(path):  # so that a kill leaves no half of a checkpoint
            path = path.rename(path.parent / atomic.partial_name(path.name))
        discard(path)

    def set_aside(self, step: int) -> epath.Path:
        folder = self.path / "damaged"
        folder.mkdir(exist_ok=True)
        names = (folder / f"{step}{f'-{n}' if n else ''}" for n in itertools.count())
        target = next(name for name in names if not name.exists())
        self.checkpoint(step).rename(target)
        return target

    def sweep(self) -> None:
        """Removes what a killed writer left unfinished."""
        for folder in (self.path, self.checkpoints, self.samples, self.path / "tokenizer"):
            for path in list(folder.iterdir()) if folder.exists() else []:
                if atomic.PARTIAL in path.name or orbax_io.UNFINISHED in path.name:
                    discard(path)


def discard(path: epath.Path) -> None:
    """Empties files before deleting them, since Drive's trash counts against its quota."""
    if not records.is_remote(path):
        for file in [Path(path), *Path(path).rglob("*")]:
            # A file with a second name is somebody's copy too.
            if file.is_file() and not file.is_symlink() and file.stat().st_nlink == 1:
                with contextlib.suppress(OSError):
                    file.write_bytes(b"")
    if path.is_dir():
        path.rmtree()
    else:
        path.unlink()


def read_record(path: epath.Path) -> dict[str, Any]:
    try:
        return records.read(path)
    except Damaged as error:
        raise UserError(
            f"{error}. Restore it from a copy. To change a setting, use flags, not this file."
        ) from error


def write_tokenizer(folder: epath.Path, tokenizer: Tokenizer) -> None:
    if (folder / "tokenizer").exists():
        discard(folder / "tokenizer")
    for name, content in tokenizer.files().items():
        records.write_bytes(folder / "tokenizer" / name, content)


def read_tokenizer(folder: epath.Path, fingerprint: str) -> Tokenizer:
    with tempfile.TemporaryDirectory() as local:  # the folder may be in a bucket
        try:
            for file in (folder / "tokenizer").iterdir():
                if file.is_file():
                    Path(local, file.name).write_bytes(file.read_bytes())
            tokenizer = tokenizers.load(Path(local))
            if tokenizer.fingerprint == fingerprint:
                return tokenizer
        except (OSError, UserError):
            pass
    raise UserError(f"{folder / 'tokenizer'} is missing or damaged. Restore it from a copy.")
