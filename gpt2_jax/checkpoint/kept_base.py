"""Keeps the checkpoint that a run's adapters lie on, which its own run may prune or set aside.

It is kept inside the adapters' run, as an export. So it needs no write to the other run, goes to
the backup, and is released with the adapters. On one disk its tensors are hard links.
"""

import contextlib
import os
from pathlib import Path

from etils import epath

from gpt2_jax.checkpoint import atomic, checkpoint, files, layout, naming, orbax_io, records
from gpt2_jax.checkpoint.records import Record
from gpt2_jax.checkpoint.run_folder import tokenizer_files
from gpt2_jax.errors import Damaged, UserError

_PARTS = {"weights", "manifest", layout.TOKENIZER, layout.EXPORT_RECORD, layout.BASE}


def find(home: epath.Path, fingerprint: str) -> epath.Path | None:
    """Returns the folder in which `home` keeps the base with that fingerprint, if it does."""
    with contextlib.suppress(Damaged):
        if records.read(home / layout.BASE / layout.EXPORT_RECORD)["fingerprint"] == fingerprint:
            return home / layout.BASE
    return None


def keep(home: epath.Path, base: Record) -> None:
    """Keeps `base` in `home` if it is a run's checkpoint. `base` is as a run records it."""
    name = base["name"]
    if not (os.path.isabs(name) or files.is_remote(name)) or find(home, base["fingerprint"]):
        return
    folder = files.locate(name)
    if folder.parent.name != layout.CHECKPOINTS or not (run := naming.run_of(folder)):
        return
    record = {key: x for key, x in run.record().items() if key not in ("asked", "resolved")}
    try:
        _write(home / layout.BASE, folder, run.path, record | {"fingerprint": base["fingerprint"]})
    except Damaged as error:
        raise UserError(
            f"The adapters' base, {name}, was removed or damaged before it could be kept. Start "
            "from a checkpoint that stays, such as that of another run or an export."
        ) from error


def copy(source: epath.Path, target: epath.Path, record: Record) -> None:
    """Gives `target` the base that `source` keeps, if any. `record` is that of both."""
    fingerprint = record.get("base", {}).get("fingerprint")
    if fingerprint and not find(target, fingerprint) and (kept := find(source, fingerprint)):
        _write(target / layout.BASE, kept, kept, records.read(kept / layout.EXPORT_RECORD))


def discard_if_damaged(home: epath.Path, whole: epath.Path) -> None:
    """Removes the base that `home` keeps if it is damaged, and the one in `whole` is not."""
    if all(files.exists(x / layout.BASE / layout.EXPORT_RECORD) for x in (home, whole)):
        try:
            checkpoint.verify(home / layout.BASE)
        except Damaged:
            checkpoint.verify(whole / layout.BASE)
            _clear(home / layout.BASE)


def _write(target: epath.Path, tensors: epath.Path, model: epath.Path, record: Record) -> None:
    """Writes an export from the weights in `tensors` and the tokenizer and base in `model`."""
    manifest = checkpoint.manifest(tensors)
    manifest["tensors"] = {"weights": manifest["tensors"]["weights"]}
    with atomic.writing(target):
        _clear(target)
        try:
            for name in files.below(tensors / "weights"):
                _link_or_copy(tensors / "weights" / name, target / "weights" / name)
            for name in tokenizer_files(model):
                records.write_bytes(target / name, files.read(model / name) or b"")
            records.write(target / orbax_io.MANIFEST, manifest)
            checkpoint.verify(target)
            copy(model, target, record)  # where adapters lie on adapters
            records.write(target / layout.EXPORT_RECORD, record)  # which says that it is whole
        except BaseException:
            with contextlib.suppress(Exception):  # the next try clears it
                _clear(target)
            raise


def _clear(folder: epath.Path) -> None:
    if not (names := files.names(folder)):
        return
    if files.is_link(folder) or {atomic.final_name(name) or name for name in names} - _PARTS:
        raise UserError(f"{folder} is in the way of the adapters' base. Move it elsewhere.")
    files.discard(folder / layout.EXPORT_RECORD)
    files.discard(folder)


def _link_or_copy(source: epath.Path, target: epath.Path) -> None:
    if not (files.is_remote(source) or files.is_remote(target)):
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # another disk, or one without links, such as Drive
            os.link(source, target)
            return
    try:
        files.copy(source, target)
    except files.ABSENT as error:
        raise Damaged(f"{source} has vanished") from error
    if not files.is_remote(target):
        atomic.flush(Path(target))
