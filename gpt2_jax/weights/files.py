"""Reads the files of a model where they lie, in a folder or inside a tar archive."""

import contextlib
import dataclasses
import itertools
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gpt2_jax.aliases import Json
from gpt2_jax.errors import Damaged, UserError

# For what is read whole: settings, vocabularies and indexes. GPT-2's largest has 1 MiB.
MAX_SMALL_BYTES = 32 << 20
MAX_ARCHIVE_MEMBERS = 20_000
COPY_AGAIN = "Download or copy it again."


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns an OSError into a message that names what was being read."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror or error}.") from error


def expanded(name: str | Path) -> Path:
    """Returns the path with its `~` replaced by the home folder."""
    try:
        return Path(name).expanduser()
    except RuntimeError:
        if Path(name).exists():
            return Path(name)
        raise UserError(
            f"In {name}, {Path(name).parts[0]} is no user's home folder. Write ~/ for your own."
        ) from None


@dataclasses.dataclass(frozen=True)
class File:
    """Stands for a range of bytes in `path`. Messages call it `label`."""

    label: str
    path: Path
    size: int
    start: int = 0

    @classmethod
    def at(cls, path: Path) -> "File":
        with reading(path):
            return cls(str(path), path, path.stat().st_size)

    def read(self, offset: int, size: int) -> bytes:
        with reading(self.label), open(self.path, "rb") as handle:
            handle.seek(self.start + offset)
            return handle.read(max(0, min(size, self.size - offset)))

    def read_whole(self) -> bytes:
        if self.size > MAX_SMALL_BYTES:
            raise UserError(
                f"{self.label} has {self.size:,} bytes; the limit for such a file is "
                f"{MAX_SMALL_BYTES >> 20} MiB. Check that it is the right file."
            )
        return self.read(0, self.size)

    def read_json(self) -> Json:
        try:
            value = json.loads(self.read_whole())
        except (ValueError, RecursionError) as error:
            raise self.damaged(f"is not valid JSON ({error})", "Correct or replace it.") from None
        if not isinstance(value, dict):
            raise UserError(f"{self.label} must hold one JSON object, in braces.")
        return value

    def damaged(self, cause: str, fix: str = COPY_AGAIN) -> Damaged:
        """Returns the error for a file that cannot be read. A failed download is named as such."""
        head = self.read(0, 256).lstrip().lower()
        if self.size == 0:
            cause = "is empty"
        elif head.startswith(b"version https://git-lfs"):
            cause, fix = "is a Git LFS pointer", "Run `git lfs pull` to get the file itself."
        elif head.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
            cause, fix = "is an HTML page, left by a download that failed", COPY_AGAIN
        return Damaged(f"{self.label} {cause}. {fix}")


@dataclasses.dataclass(frozen=True)
class ModelFolder:
    label: str
    files: dict[str, File]


def list_folder(path: Path) -> ModelFolder:
    with reading(path):
        files = {file.name: File.at(file) for file in path.iterdir() if file.is_file()}
    return ModelFolder(str(path), files)


def list_archive(path: Path) -> list[ModelFolder]:
    """Returns the folders of a plain tar archive. Nothing is unpacked, and links are left out."""
    try:
        with reading(path), tarfile.open(path, "r:") as archive:
            members = list(itertools.islice(archive, MAX_ARCHIVE_MEMBERS + 1))
    except (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError) as error:
        raise File.at(path).damaged(
            f"is cut short, or is not a plain tar archive ({error})",
            "Copy it again; if it is compressed, unpack it and name the folder.",
        ) from None
    if len(members) > MAX_ARCHIVE_MEMBERS:
        raise UserError(
            f"{path} has more than {MAX_ARCHIVE_MEMBERS:,} members. Unpack it and name the folder."
        )
    folders: dict[PurePosixPath, ModelFolder] = {}
    for member in members:
        if member.isfile() and not member.issparse():
            name = PurePosixPath(member.name)
            folder = folders.setdefault(name.parent, ModelFolder(f"{path}:{name.parent}", {}))
            folder.files[name.name] = File(f"{path}:{name}", path, member.size, member.offset_data)
    return list(folders.values())
