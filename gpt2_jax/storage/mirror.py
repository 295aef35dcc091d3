"""Copies a run, with one checkpoint, to a second folder and back."""

import os
from pathlib import Path

from etils import epath

from gpt2_jax.storage import atomic, checkpoint, records
from gpt2_jax.storage.run_folder import RECORD, RunFolder, discard


def _files(folder: epath.Path) -> list[epath.Path]:
    children = sorted(folder.iterdir()) if folder.exists() else []
    children = [child for child in children if atomic.PARTIAL not in child.name]
    return [file for child in children for file in (_files(child) if child.is_dir() else [child])]


def copy_record(source: RunFolder, target: RunFolder) -> None:
    """The record comes first: it marks the folder as ours, should the rest be cut off."""
    _copy_small(source, target, [source.path / RECORD, *_files(source.path / "tokenizer")])


def copy_logs(source: RunFolder, target: RunFolder) -> None:
    files = [source.metrics, source.plot, *_files(source.samples)]
    _copy_small(source, target, [file for file in files if file.exists()])


def _copy_small(source: RunFolder, target: RunFolder, files: list[epath.Path]) -> None:
    for file in files:
        copy, content = target.path / os.fspath(file.relative_to(source.path)), file.read_bytes()
        if not (copy.exists() and copy.read_bytes() == content):
            records.write_bytes(copy, content)


def copy_checkpoint(source: RunFolder, target: RunFolder, step: int) -> None:
    """The copy gets its name only once every tensor has been read back from it and verified."""
    original, final = source.checkpoint(step), target.checkpoint(step)
    remote = records.is_remote(final)  # a bucket cannot rename; loading finds a partial copy
    partial = final if remote else final.parent / atomic.partial_name(final.name)
    try:
        for file in _files(original):
            copy = partial / os.fspath(file.relative_to(original))
            copy.parent.mkdir(parents=True, exist_ok=True)
            file.copy(copy, overwrite=True)
        if not remote and partial.exists():
            atomic.flush(Path(partial))
        checkpoint.verify(partial)
        if not remote:
            partial.rename(final)
    except BaseException:
        if partial.exists():
            discard(partial)
        raise


def back_up(run: RunFolder, mirror: RunFolder, step: int) -> None:
    """The older copy goes only when the new one is whole."""
    copy_record(run, mirror)
    copy_logs(run, mirror)
    if step not in mirror.steps():
        copy_checkpoint(run, mirror, step)
    for other in mirror.steps():
        if other != step:
            mirror.remove(other)
