"""Reads and writes LevelDB's sorted table, which holds a TensorFlow checkpoint's index.

A table is a row of blocks, then a block that lists them, then a footer that points to that list.
Reading raises ValueError for whatever is not such a table.
"""

import os
import struct
from collections.abc import Iterator, Mapping

import google_crc32c

from gpt2_jax.weights.formats.protobuf import read_varint, varint

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
# Keys share their prefixes, so without these a small file could unfold into a huge table.
MAX_KEY_BYTES = 1024
MAX_ENTRIES = 200_000

_FOOTER = 48
_TRAILER = 5  # after each block: its compression and its checksum
_RESTART_EVERY = 16  # how often a key is spelled in full


def checksum(data: bytes) -> int:
    """Returns the CRC32C, masked as LevelDB does."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def decode(data: bytes) -> dict[bytes, bytes]:
    """Returns a table's values by key. Raises ValueError if it is damaged."""
    if len(data) < _FOOTER or not data.endswith(MAGIC):
        raise ValueError("its footer is missing")
    _, _, at = _read_handle(data, len(data) - _FOOTER)
    start, size, _ = _read_handle(data, at)
    table: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _entries(_read_block(data, start, size)):
        start, size, _ = _read_handle(handle, 0)
        if start < end:
            raise ValueError("its blocks overlap")
        end = start + size
        for key, value in _entries(_read_block(data, start, size)):
            table[key] = value
            if len(table) > MAX_ENTRIES:
                raise ValueError(f"it has more than {MAX_ENTRIES:,} entries")
    return table


def encode(table: Mapping[bytes, bytes]) -> bytes:
    """Returns the table as one block, which gives TensorFlow's own bytes up to 256 KiB."""
    data = bytearray()

    def append(entries: Mapping[bytes, bytes]) -> bytes:
        block = _block(entries)
        handle = varint(len(data)) + varint(len(block))
        data.extend(block + b"\0" + struct.pack("<I", checksum(block + b"\0")))
        return handle

    blocks = {_successor(max(table)): append(table)}
    footer = append({}) + append(blocks)  # the first lists filters, of which there are none
    return bytes(data) + footer.ljust(_FOOTER - len(MAGIC), b"\0") + MAGIC


def _read_handle(data: bytes, at: int) -> tuple[int, int, int]:
    start, at = read_varint(data, at)
    size, at = read_varint(data, at)
    return start, size, at


def _read_block(data: bytes, start: int, size: int) -> bytes:
    end = start + size
    if size < 4 or end + _TRAILER > len(data):
        raise ValueError("a block lies outside the file")
    if checksum(data[start : end + 1]) != struct.unpack_from("<I", data, end + 1)[0]:
        raise ValueError("a block fails its checksum")
    if data[end]:
        raise ValueError("a block is compressed, which TensorFlow does not do in a checkpoint")
    return data[start:end]


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    key, at = b"", 0
    while at < end:
        shared, at = read_varint(block, at)
        unshared, at = read_varint(block, at)
        size, at = read_varint(block, at)
        if shared > len(key) or shared + unshared > MAX_KEY_BYTES or at + unshared + size > end:
            raise ValueError("an entry has an impossible size")
        previous, key = key, key[:shared] + block[at : at + unshared]
        if previous and key <= previous:
            raise ValueError("its entries are out of order")
        at += unshared + size
        yield key, block[at - size : at]


def _block(entries: Mapping[bytes, bytes]) -> bytes:
    block, restarts, previous = bytearray(), [0], b""
    for count, (key, value) in enumerate(sorted(entries.items())):
        if count and count % _RESTART_EVERY == 0:
            restarts.append(len(block))
            previous = b""
        shared = len(os.path.commonprefix([previous, key]))
        block += varint(shared) + varint(len(key) - shared) + varint(len(value))
        block += key[shared:] + value
        previous = key
    return bytes(block) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))


def _successor(key: bytes) -> bytes:
    """The shortest key that does not sort before `key`."""
    at = len(key) - len(key.lstrip(b"\xff"))
    return key[:at] + bytes([key[at] + 1]) if at < len(key) else key
