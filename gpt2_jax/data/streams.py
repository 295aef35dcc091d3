"""Opens and decompresses files, and turns read errors into messages for the user."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

from gpt2_jax.errors import UserError

COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".xz": "xz",
}
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "bz2": re.compile(rb"BZh[1-9]1AY&SY"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_BLOCK = 1 << 16


@contextlib.contextmanager
def opened(file: Path) -> Iterator[IO[bytes]]:
    """Opens a file's raw bytes, without decompressing them, and reports errors as UserError."""
    with reported(file), open(file, "rb") as handle:
        yield handle


@contextlib.contextmanager
def reported(name: Path | str) -> Iterator[None]:
    """Turns errors from reading or decompressing the file `name` into UserError."""
    try:
        yield
    except (zlib.error, lzma.LZMAError, zipfile.BadZipFile, EOFError) as error:
        raise damaged(name, error) from error
    except RecursionError:
        raise UserError(f"{name} has a row that is nested too deeply. Flatten it.") from None
    except OSError as error:
        if error.errno is None:  # from a decompressor, and not from the system
            raise damaged(name, error) from error
        raise UserError(
            f"Cannot read {name}: {error.strerror or error}. Check the file and its permissions."
        ) from error


def damaged(file: Path | str, reason: object) -> UserError:
    return UserError(
        f"{file} is damaged, or not what its extension says: {str(reason)[:200].rstrip('.')}. "
        "Copy or write it again."
    )


def head(stream: IO[bytes], size: int = 64) -> bytes:
    """Returns the first bytes of a stream, and rewinds it."""
    first = stream.read(size)
    stream.seek(0)
    return first


def compression_of(first: bytes) -> str:
    """Returns the compression that a file's first bytes show, or "" for none."""
    return next((name for name, magic in _MAGIC.items() if magic.match(first)), "")


def unpacked(stored: IO[bytes], compression: str) -> IO[bytes]:
    """Returns the decompressed stream, which can be rewound but may not seek elsewhere."""
    unpackers: dict[str, Callable[[], Any]] = {
        "": lambda: stored,
        "gzip": lambda: gzip.GzipFile(fileobj=stored),
        "bz2": lambda: bz2.BZ2File(stored),
        "xz": lambda: lzma.LZMAFile(stored),  # noqa: SIM115
        "zstd": lambda: io.BufferedReader(_Restarting(stored, _zstd_blocks)),
        "zlib": lambda: io.BufferedReader(_Restarting(stored, _zlib_blocks)),
    }
    return cast(IO[bytes], unpackers[compression]())


@contextlib.contextmanager
def seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yields a temporary copy on disk, for a reader that must seek in compressed data."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def _zstd_blocks(stored: IO[bytes]) -> Iterator[bytes]:
    import pyarrow  # slow to import, and most corpora do not need it

    # Arrow closes the file that it is given, so it gets one of its own.
    borrowed = _Restarting(stored, lambda same: iter(lambda: same.read(_BLOCK), b""))
    with pyarrow.CompressedInputStream(borrowed, "zstd") as stream:
        yield from iter(lambda: stream.read(_BLOCK), b"")


def _zlib_blocks(stored: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        packed = inflater.unconsumed_tail or stored.read(_BLOCK)
        if not (block := inflater.decompress(packed, _BLOCK)) and not packed:
            raise EOFError("it is cut short")
        yield block


class _Restarting(io.RawIOBase):
    """Presents generated blocks as a file, which rewinds by generating them again."""

    def __init__(self, stored: IO[bytes], blocks: Callable[[IO[bytes]], Iterator[bytes]]) -> None:
        self._stored, self._make = stored, blocks
        self.seek(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        if offset or whence:
            raise io.UnsupportedOperation("it can only go back to its start")
        self._stored.seek(0)
        self._blocks, self._rest, self._at = filter(None, self._make(self._stored)), b"", 0
        return 0

    def readinto(self, buffer: Any) -> int:
        block = self._rest or next(self._blocks, b"")
        size = min(len(block), len(buffer))
        buffer[:size], self._rest = block[:size], block[size:]
        self._at += size
        return size
