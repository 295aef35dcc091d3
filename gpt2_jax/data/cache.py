"""Keeps the token cache, which has a folder per corpus, written once and then memory-mapped."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from gpt2_jax.checkpoint import atomic
from gpt2_jax.data import files, streams
from gpt2_jax.data.encode import Encoded
from gpt2_jax.data.parts import DOCUMENT_START, EXCHANGE_START
from gpt2_jax.data.split import document_ends
from gpt2_jax.errors import UserError, notice
from gpt2_jax.tokenizer import Tokenizer

FORMAT = 1
TOKENS, FLAGS = "tokens.bin", "flags.bin"
# Up to these sizes a file is hashed at every start, which takes about a second a gigabyte.
_ALWAYS_HASHED_INPUT = 1 << 26
_ALWAYS_HASHED_CACHE = 1 << 30


class Cached(NamedTuple):
    """Holds a corpus's memory-mapped token ids and flags, and what is known about them."""

    folder: Path
    ids: np.ndarray
    flags: np.ndarray | None
    documents: int
    is_dialogue: bool
    digest: str  # of the ids and flags
    facts: Mapping[str, Any]  # extra metadata stored by whoever wrote the cache


def obtain(
    folder: Path,
    tokens: Callable[[], Iterable[Encoded]],
    tokenizer: Tokenizer,
    facts: Mapping[str, Any],
) -> Cached:
    """Opens a cache. If it is missing or damaged, one process writes it while the others wait.

    `facts` are stored with it after `tokens` has run, so `tokens` may still add to them.
    """
    if found := read(folder):
        return found
    with atomic.writing(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            if found := read(folder):
                return found
            if folder.exists():
                notice(f"The token cache {folder} is damaged, so it is written again.")
            for abandoned in folder.parent.glob(f".{folder.name}{atomic.PARTIAL}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with atomic.new_folder(folder) as partial:
                _write(partial, tokens(), tokenizer, facts)
    if found := read(folder):
        return found
    raise UserError(f"The token cache {folder} does not read back. Set data.cache_dir elsewhere.")


def _locked(folder: Path) -> filelock.AcquireReturnProxy:
    lock = filelock.FileLock(folder.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=2)
    except filelock.Timeout:
        notice("Another process is tokenizing the same corpus. Waiting for it.")
        return lock.acquire()


def read(folder: Path) -> Cached | None:
    """Returns the cache in `folder`, or None if it is missing, incomplete or damaged."""
    try:
        info = json.loads((folder / files.CACHE_INFO).read_bytes())
        ids = _mapped(folder / TOKENS, info["dtype"], info)
        flags = _mapped(folder / FLAGS, "u1", info) if FLAGS in info["sha256"] else None
        digest = "".join(value for _, value in sorted(info["sha256"].items()))
        facts = dict(info.get("facts", {}))
        return Cached(folder, ids, flags, info["documents"], info["dialogue"], digest, facts)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _mapped(file: Path, dtype: str, info: dict[str, Any]) -> np.ndarray:
    array = np.memmap(file, dtype, mode="r")
    if len(array) != info["tokens"] or (
        array.nbytes <= _ALWAYS_HASHED_CACHE and _sha256(file) != info["sha256"][file.name]
    ):
        raise ValueError(f"{file} is damaged")
    return np.asarray(array)


def _sha256(file: Path) -> str:
    with open(file, "rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def _write(
    folder: Path, blocks: Iterable[Encoded], tokenizer: Tokenizer, facts: Mapping[str, Any]
) -> None:
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    digests: dict[str, Any] = {}
    tokens, documents, is_dialogue, after_end = 0, 0, False, True
    for ids, flags in blocks:
        tokens += len(ids)
        arrays = {TOKENS: ids.astype(dtype)}
        if flags is None:
            documents += len(document_ends(ids, tokenizer.eot_id, after_end))
            after_end = bool(ids[-1] == tokenizer.eot_id) if len(ids) else after_end
        else:
            arrays[FLAGS] = flags
            documents += int(np.count_nonzero(flags & DOCUMENT_START))
            is_dialogue = is_dialogue or bool((flags & EXCHANGE_START).any())
        for name, array in arrays.items():
            digests.setdefault(name, hashlib.sha256()).update(array)
            with open(folder / name, "ab") as handle:
                handle.write(array.data)
    info = {
        "format": FORMAT,
        "dtype": dtype,
        "tokens": tokens,
        "documents": documents,
        "dialogue": is_dialogue,
        "facts": facts,
        "sha256": {name: digest.hexdigest() for name, digest in digests.items()},
    }
    (folder / files.CACHE_INFO).write_text(json.dumps(info, indent=2) + "\n", encoding="utf-8")


def stamp(file: Path) -> tuple[int, int, int]:
    """Returns a size and times that change on any write, even if the mtime is put back."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def content_digest(file: Path, root: Path) -> str:
    """Returns a file's SHA-256. A large file's is remembered under `root` until it changes."""
    with streams.opened(file):
        size, *times = stamp(file)
        # Within a clock tick of its last write, a file could change again and keep its stamp.
        if size <= _ALWAYS_HASHED_INPUT or time.time_ns() - max(times) < 3e9:
            return _sha256(file)
        known = note(root, file.resolve(), size, times)
        if not known.is_file():
            remember(known, _sha256(file))
        return known.read_text(encoding="ascii")


def note(root: Path, *about: object) -> Path:
    """Returns the path of the small cache file that remembers a value for the key `about`."""
    return root / "digests" / hashlib.sha256(ascii(about).encode()).hexdigest()[:32]


def remember(file: Path, text: str) -> None:
    with atomic.new_file(file) as partial:
        partial.write_text(text, encoding="ascii")
