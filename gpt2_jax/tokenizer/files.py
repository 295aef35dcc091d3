"""Reads a tokenizer's files, within a limit, and names the one that is damaged."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from gpt2_jax.aliases import Json
from gpt2_jax.errors import UserError

MAX_FILE_BYTES = 256 << 20


@contextlib.contextmanager
def reading(file: Path, what: str = "It") -> Iterator[None]:
    """Turns any failure to parse a tokenizer's file into a message that names the file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UserError(
            f"Cannot read {file}: {str(error)[:200]}. {what} is damaged or belongs to no "
            "tokenizer; copy or download it again."
        ) from error


def read_bytes(file: Path) -> bytes:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise UserError(
            f"{file} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a tokenizer. "
            "Check that it is the right file."
        )
    content = file.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise UserError(f"{file} is a Git LFS pointer. Run `git lfs pull` to get the file itself.")
    return content


def read_text(file: Path) -> str:
    with reading(file):
        return read_bytes(file).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")


def read_json(file: Path) -> Json:
    with reading(file):
        value = json.loads(read_text(file))
        if not isinstance(value, dict):
            raise ValueError("it holds no JSON object")
        return value


def optional_json(file: Path) -> Json:
    return read_json(file) if file.is_file() else {}
