"""Checks a downloaded file against the digest that the Hub gave for it."""

import contextlib
import hashlib
import re
from pathlib import Path

from gpt2_jax.checkpoint.cache import cache_folder

# A larger file is read through once, and again only when its size or time has changed.
ALWAYS_CHECKED_BYTES = 32 << 20


def is_digest(etag: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", etag) is not None


def matches(path: Path, etag: str) -> bool:
    """Returns False only if `etag` is a digest, and of other content."""
    if not is_digest(etag):
        return True
    stat = path.stat()
    if stat.st_size <= ALWAYS_CHECKED_BYTES:
        return _has_digest(path, etag)
    receipt = cache_folder("checked") / f"{etag}-{stat.st_size}-{stat.st_mtime_ns}"
    if receipt.exists():
        return True
    if not _has_digest(path, etag):
        return False
    with contextlib.suppress(OSError):  # then it is only read again next time
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()
    return True


def _has_digest(path: Path, etag: str) -> bool:
    if len(etag) == 64:
        return _digest(path, "sha256") == etag
    # The Hub gives a small file's id in Git, and some mirrors its plain SHA-1.
    as_blob = b"blob %d\0" % path.stat().st_size
    return _digest(path, "sha1", as_blob) == etag or _digest(path, "sha1") == etag


def _digest(path: Path, name: str, start: bytes = b"") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(name, start)).hexdigest()
