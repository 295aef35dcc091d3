"""Tells models apart by all of their weights, whatever the format that holds them."""

import contextlib
import dataclasses
import hashlib
import json
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from gpt2_jax.model.config import is_adapter, tensor_shapes
from gpt2_jax.weights.source import ReadTensor, Source


def noting(source: Source, note: Callable[[str], object]) -> Source:
    """Returns the same model. Once it has been opened and read, `note` gets its fingerprint.

    Runs store this value, so it must never change: docs/format.md defines it.
    """

    @contextlib.contextmanager
    def opened() -> Iterator[ReadTensor]:
        sums: dict[str, int] = {}

        def summing(name: str) -> np.ndarray:
            tensor = read(name)
            if not is_adapter(name):  # new ones change nothing, and trained ones come merged
                sums[name] = zlib.crc32(np.ascontiguousarray(tensor, "<f4").data)
            return tensor

        with source.open() as read:
            yield summing
            for name in tensor_shapes(source.shape):
                if name not in sums:
                    summing(name)
        note(hashlib.sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()[:32])

    return dataclasses.replace(source, open=opened)


def of(source: Source) -> str:
    """Reads every tensor, one at a time."""
    found: list[str] = []
    with noting(source, found.append).open():
        pass
    return found[0]
