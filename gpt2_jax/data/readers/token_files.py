"""Files that hold ids already: `.npz`, `.bin` and TFRecords."""

import itertools
import struct
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from gpt2_jax.data.files import damaged
from gpt2_jax.data.parts import Part, Then
from gpt2_jax.data.readers import tfrecord
from gpt2_jax.errors import UserError, notice
from gpt2_jax.tokenizer import END_OF_TEXT, Tokenizer

_BLOCK_BYTES = 1 << 21
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}

Block = tuple[str, np.ndarray]  # where it is, and its ids


def read_npz(file: Path, stream: IO[bytes], tokenizer: Tokenizer) -> Iterator[Part]:
    """Each array ends a document. It is read in blocks, and nothing is unpickled."""
    spelling, spelled = np.array(tokenizer.encode("|endoftext"), np.uint32).tobytes(), False
    try:
        archive = zipfile.ZipFile(stream)
        for name in archive.namelist():
            where, member = f"{file}, {name.removesuffix('.npy')}", archive.open(name)
            if np.lib.format.read_magic(member) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(member)
            if shape != (0,) and (dtype.kind not in "iu" or len(shape) != 1):
                raise UserError(
                    f"{where} holds {dtype} of shape {shape}. Save each document as a flat "
                    "array of whole numbers."
                )
            for part in _documents(_blocks(member, dtype, where, shape[0]), tokenizer):
                spelled = spelled or spelling in np.asarray(part.content, np.uint32).tobytes()
                yield part
    except (zipfile.BadZipFile, ValueError, RuntimeError) as error:
        raise damaged(file, error) from error
    if spelled:
        notice(
            f"{file} spells {END_OF_TEXT} as ordinary tokens, as gpt-2-simple does. They are "
            "learned as they are. For true end markers, train on the text that it was made from."
        )


def read_bin(file: Path, stream: IO[bytes], tokenizer: Tokenizer) -> Iterator[Part]:
    header = stream.read(_LLMC_HEADER_BYTES)
    dtype, count = "<u2", None
    if header[:8] in _LLMC_TYPES:
        dtype, count = _LLMC_TYPES[header[:8]], int.from_bytes(header[8:12], "little")
    else:
        stream.seek(0)
    return _documents(_blocks(stream, np.dtype(dtype), str(file), count), tokenizer)


def read_tfrecord(file: Path, stream: IO[bytes], tokenizer: Tokenizer) -> Iterator[Part]:
    records = ((at, tfrecord.text_ids(data, at)) for at, data in tfrecord.records(file, stream))
    first = list(itertools.islice(records, 16))
    # gpt-neo cuts one stream with separators into equal records. ConnorJL's are a document each.
    sizes = {len(ids) for _, ids in first}
    equal = len(first) > 1 and len(sizes) == 1 and min(sizes) >= 512
    if equal or any(tokenizer.eot_id in ids for _, ids in first):
        yield from _documents(itertools.chain(first, records), tokenizer)
    else:
        for record in itertools.chain(first, records):
            yield from _documents([record], tokenizer)


def _blocks(stream: IO[bytes], dtype: np.dtype, where: str, count: int | None) -> Iterator[Block]:
    seen = 0
    while data := stream.read(_BLOCK_BYTES):
        if len(data) % dtype.itemsize:
            raise damaged(where, f"its size is no multiple of {dtype.itemsize} bytes")
        seen += len(data) // dtype.itemsize
        yield where, np.frombuffer(data, dtype)
    if count not in (None, seen):
        raise damaged(where, f"its header counts {count:,} tokens and it holds {seen:,}")


def _documents(blocks: Iterable[Block], tokenizer: Tokenizer) -> Iterator[Part]:
    """One stream of ids, such that exactly one end-of-text id follows each document."""
    ended = True
    for where, ids in blocks:
        if not ids.size:
            continue
        if ids.min() < 0 or ids.max() >= tokenizer.vocab_size:
            raise UserError(
                f"{where} holds the id {ids.min() if ids.min() < 0 else ids.max()}, outside the "
                f"vocabulary of {tokenizer.vocab_size:,}. Use the model or tokenizer that it was "
                "made with, or give the text instead."
            )
        ends = ids == tokenizer.eot_id
        yield Part(ids[~(ends & np.append(ended, ends[:-1]))], Then.NEXT)
        ended = bool(ends[-1])
    if not ended:
        yield Part(np.empty(0, np.uint32), Then.END)
