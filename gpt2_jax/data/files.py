"""Finds the files that a path names, tells their formats, and opens them."""

import contextlib
import glob
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

from gpt2_jax.errors import UserError

CACHE_INFO = "token_cache.json"
FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".npz": "npz",
    ".bin": "bin",
    ".tfrecord": "tfrecord",
    ".tfrecords": "tfrecord",
}
_ADVICE = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save it as CSV"),
    **dict.fromkeys((".docx", ".doc", ".odt", ".rtf", ".pdf", ".epub"), "Save it as plain text"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"), "Unpack it"),
}
# A token cache or a run folder inside the corpus must not become part of it.
_OUR_FOLDERS = {CACHE_INFO, "metrics.jsonl", "gpt2_jax_tokenizer.json"}


class Found(NamedTuple):
    files: list[Path]
    passed_over: list[Path]


def _suffix(file: Path) -> str:
    name = re.sub(r"-\d+-of-\d+$", "", file.name.lower().removesuffix(".gz"))
    return os.path.splitext(name)[1]


def format_of(file: Path) -> str | None:
    return FORMATS.get(_suffix(file))


def find(path: str) -> Found:
    """The files of a file, folder or glob, in an order that no file system changes."""
    pattern = os.path.expanduser(path)
    names = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    named = {Path(name) for name in names if os.path.isfile(name)}
    inside = dict(pair for name in names if os.path.isdir(name) for pair in _walk(Path(name)))
    if not names:
        raise UserError(
            f"There is no file or folder {path}, and no file matches it as a pattern. "
            "Check the spelling and the current folder."
        )
    for file in sorted(named):
        if advice := _ADVICE.get(_suffix(file)):
            raise UserError(f"Cannot read {file}: {_suffix(file)} is no data format. {advice}.")
    taken = named | {file for file, is_data in inside.items() if is_data}
    if not taken:
        raise UserError(
            f"{path} holds no data file ({' '.join(FORMATS)}). To read other files as text, "
            f"name them with a pattern, such as '{Path(path, '*')}'."
        )
    return Found(sorted(taken, key=lambda file: file.parts), sorted(inside.keys() - taken))


def _walk(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Every file inside, and whether it is data."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")

    seen, left_out = set(), set()
    for name, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        parent = Path(name)
        if parent.resolve() in seen:  # through a link
            folders.clear()
            continue
        seen.add(parent.resolve())
        folders.sort()
        apart = parent.name.startswith(".") or _OUR_FOLDERS.intersection(names)
        if parent != folder and (apart or parent.parent in left_out):
            left_out.add(parent)
        for file in map(parent.joinpath, names):
            visible = parent not in left_out and not file.name.startswith(".")
            yield file, visible and bool(format_of(file)) and file.is_file()


@contextlib.contextmanager
def opened(file: Path) -> Iterator[IO[bytes]]:
    """The file as stored. What goes wrong in reading or unpacking it becomes a message."""
    try:
        with open(file, "rb") as handle:
            yield handle
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise damaged(file, error) from error
    except OSError as error:
        raise UserError(
            f"Cannot read {file}: {error.strerror or error}. Check the file and its permissions."
        ) from error


def damaged(file: Path | str, reason: object) -> UserError:
    return UserError(
        f"{file} is damaged, or not what its extension says: {str(reason)[:200].rstrip('.')}. "
        "Copy or write it again."
    )


def unpacked(file: Path, stored: IO[bytes]) -> IO[bytes]:
    is_gzip = file.name.lower().endswith(".gz")
    return cast(IO[bytes], gzip.GzipFile(fileobj=stored)) if is_gzip else stored


class Text:
    """A file's characters, with every line end as \\n and without a byte-order mark."""

    def __init__(self, file: Path, stream: IO[bytes], encoding: str) -> None:
        self.file, self._encoding = file, encoding
        try:
            self._stream = io.TextIOWrapper(stream, encoding=encoding)
        except LookupError:
            raise UserError(
                f"data.encoding={encoding} is no text encoding. Try utf-8, utf-16 or cp1252."
            ) from None
        self._at_start, self._line = True, 1

    def close(self) -> None:
        self._stream.close()

    def rewind(self) -> None:
        self._stream.seek(0)
        self._at_start, self._line = True, 1

    def read(self, size: int, line: bool = False) -> str:
        """Up to `size` characters, or up to the line's end."""
        try:
            text = self._stream.readline(size) if line else self._stream.read(size)
        except UnicodeError as error:
            raise self._not_text(getattr(error, "reason", str(error))) from None
        if "\0" in text:
            number = self._line + text.count("\n", 0, text.index("\0"))
            raise self._not_text(f"line {number} holds a zero byte, which must be removed")
        self._line += text.count("\n")
        if self._at_start:
            self._at_start = False
            return text.removeprefix("\ufeff") or self.read(size, line)
        return text

    def lines(self, limit: int) -> Iterator[str]:
        number = 0
        while line := self.read(limit + 2, line=True):
            number += 1
            if len(line) > limit:
                raise UserError(
                    f"{self.file}, line {number} is longer than {limit:,} characters, the limit "
                    "for a row. Split it, or give it as a text file."
                )
            yield line

    def _not_text(self, reason: str) -> UserError:
        return UserError(
            f"{self.file} is not {self._encoding} text ({reason}). If it is text, set "
            "data.encoding to the encoding it was saved in, such as cp1252 or utf-16 "
            "(--encoding for prepare)."
        )
