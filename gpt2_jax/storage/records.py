"""The JSON files of our format: each carries its format version and a checksum of itself."""

import json
import zlib
from pathlib import Path
from typing import Any

from etils import epath

from gpt2_jax.errors import Damaged, UserError
from gpt2_jax.storage import atomic

FORMAT = 1


def is_remote(path: Any) -> bool:
    return str(path).startswith("gs://")


def locate(path: Any) -> epath.Path:
    """Orbax wants absolute paths."""
    return epath.Path(path if is_remote(path) else Path(path).expanduser().resolve())


def write_bytes(path: epath.Path, content: bytes) -> None:
    if is_remote(path):  # an object appears whole
        path.write_bytes(content)
        return
    with atomic.new_file(Path(path)) as partial:
        partial.write_bytes(content)


def _crc(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def sealed(record: dict[str, Any]) -> dict[str, Any]:
    record = {"format": FORMAT, **record}
    return record | {"crc32": _crc(record)}


def write(path: epath.Path, record: dict[str, Any]) -> None:
    write_bytes(path, json.dumps(sealed(record), indent=1).encode())


def read(path: epath.Path) -> dict[str, Any]:
    try:
        record = dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError) as error:
        raise Damaged(f"{path} is missing or cut short") from error
    whole = record.pop("crc32", None) == _crc(record)
    # A flipped bit can raise a manifest's version; its run's own record tells a newer format.
    if (whole or path.name != "manifest.json") and _is_newer(record.get("format")):
        raise UserError(
            f"{path} has format {record['format']}, but this gpt2_jax reads only up to {FORMAT}. "
            "Upgrade gpt2_jax."
        )
    if not whole:
        raise Damaged(f"{path} has been changed or damaged")
    del record["format"]
    return record


def _is_newer(version: Any) -> bool:
    return isinstance(version, int) and version > FORMAT
