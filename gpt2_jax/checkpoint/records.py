"""Reads and writes our JSON files, each of which carries its format and its own checksum."""

import json
import zlib
from pathlib import Path

from etils import epath

from gpt2_jax.checkpoint import atomic, files
from gpt2_jax.checkpoint.files import is_remote as is_remote
from gpt2_jax.checkpoint.files import locate as locate
from gpt2_jax.checkpoint.migrate import Record as Record
from gpt2_jax.checkpoint.migrate import migrate
from gpt2_jax.errors import Damaged, UserError

FORMAT = 3


def write_bytes(path: epath.Path, content: bytes) -> None:
    """Writes a file so that it appears whole or not at all."""
    if is_remote(path):  # an object appears whole
        path.write_bytes(content)
        return
    with atomic.new_file(Path(path)) as partial:
        partial.write_bytes(content)


def _crc(record: Record) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def sealed(record: Record) -> Record:
    """Returns the record with its format and its checksum."""
    record = {"format": FORMAT, **record}
    return record | {"crc32": _crc(record)}


def write(path: epath.Path, record: Record) -> None:
    write_bytes(path, json.dumps(sealed(record), indent=1).encode())


def read(path: epath.Path) -> Record:
    """Returns the record in today's format. Raises `Damaged`, or `files.Unreadable`."""
    try:
        record = dict(json.loads(files.read(path) or b""))
    except (ValueError, TypeError, RecursionError) as error:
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
    return migrate(record)


def _is_newer(version: object) -> bool:
    return isinstance(version, int) and version > FORMAT
