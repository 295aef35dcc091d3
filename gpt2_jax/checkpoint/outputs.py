"""Decides what a command's output may replace."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpt2_jax.checkpoint import atomic, files, layout
from gpt2_jax.checkpoint.files import PathLike
from gpt2_jax.errors import UserError


def check_output(output: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Raises `UserError` if writing `output` could harm an input, a run or a backup.

    A new name is allowed anywhere but among a run's own files. So is replacing an ordinary file
    or folder: whether the user must ask for that is the caller's matter.

    Args:
      output: the local file or folder that will be written, or replaced with all that is in it.
      inputs: the files and folders that the command reads. What a folder holds counts too.
        Names that are no local path, such as a Hub id, are ignored.
    """
    files.check_mounted(os.path.expanduser(output))
    with atomic.writing(output):
        for target in _meanings(output):
            _check_runs(output, target)
            if _holds_anything(target):
                for source in filter(None, inputs):
                    _check_input(output, target, source)


def _meanings(path: PathLike) -> set[Path]:
    """A link means itself, and what it leads to."""
    parent, name = os.path.split(os.path.abspath(path := os.path.expanduser(path)))
    return {Path(os.path.realpath(parent), name), Path(os.path.realpath(path))}


def _holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


def _check_runs(output: PathLike, target: Path) -> None:
    for run in filter(layout.looks_like_run, target.parents):
        own = target.relative_to(run).parts[0] in layout.RUN_NAMES
        if own or (target.is_dir() and _holds_anything(target)):
            raise UserError(
                f"{output} lies in the run or backup {run}, where nothing is replaced. Name "
                "another output."
            )
    for folder, _, _ in os.walk(target):
        if layout.looks_like_run(Path(folder)):
            relation = "is" if Path(folder) == target else f"holds {folder}, which is"
            raise UserError(
                f"{output} {relation} a run or a backup, and is never replaced. Name another "
                "output."
            )


def _check_input(output: PathLike, target: Path, source: PathLike) -> None:
    for path in _parts(source):
        if path.is_relative_to(target):
            raise UserError(f"{output} is, or holds, the input {source}. Name another output.")
        # A run's own files are known by name; any file of another folder may be read.
        if target.is_relative_to(path) and not layout.looks_like_run(path):
            raise UserError(f"{output} lies in the input {source}. Name another output.")


def _parts(source: PathLike) -> Iterator[Path]:
    """An input, and what the links in it lead to, as in a model of the Hub's cache."""
    for path in filter(os.path.exists, _meanings(source)):
        yield path
        if path.is_dir():
            yield from (Path(os.path.realpath(x)) for x in path.iterdir() if x.is_symlink())
