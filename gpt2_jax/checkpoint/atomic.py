"""Writes files and folders that appear whole or not at all."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from gpt2_jax.errors import UserError

PARTIAL = ".partial-"


def partial_name(name: str) -> str:
    """Returns a unique hidden name, under which a file or folder is written until it is whole."""
    return f".{name}{PARTIAL}{uuid.uuid4().hex[:8]}"


def final_name(name: str) -> str:
    """Returns the name from which `partial_name` made this one, or "" if it did not."""
    match = re.fullmatch(rf"\.(.+){re.escape(PARTIAL)}[0-9a-f]{{8}}", name)
    return match[1] if match else ""


def flush(path: Path) -> None:
    """Makes a file durable, or all files of a folder. Mounted Drive loses unflushed writes."""
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with open(file, "rb+") as handle:
            os.fsync(handle.fileno())


@contextlib.contextmanager
def writing(path: os.PathLike[str] | str) -> Iterator[None]:
    """Turns a full disk or a missing permission into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Free some room there or choose "
            "another place. What was saved earlier is unharmed."
        ) from error


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` if the block ends without an error."""
    partial = path.with_name(partial_name(path.name))
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            flush(partial)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which replaces `path` if the block ends without an error."""
    path = path.resolve()
    partial, old = (path.with_name(partial_name(path.name)) for _ in range(2))
    with writing(path):
        partial.mkdir(parents=True)
        try:
            yield partial
            flush(partial)
            if path.is_dir():
                path.rename(old)
            partial.rename(path)
            shutil.rmtree(old, ignore_errors=True)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)
            shutil.rmtree(partial, ignore_errors=True)
