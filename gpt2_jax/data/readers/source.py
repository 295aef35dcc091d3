"""What a reader is, and what it is given."""

from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from gpt2_jax.data.parts import Part, ReadOptions
from gpt2_jax.data.rows import Row
from gpt2_jax.tokenizer import Tokenizer


class OpenFile(NamedTuple):
    name: str  # for messages
    stream: IO[bytes]  # unpacked; it can go back to its start
    options: ReadOptions


class Reader(NamedTuple):
    """A container holds `rows`, which a layout makes into text, or `ids`."""

    suffixes: tuple[str, ...]
    rows: Callable[[OpenFile], Iterator[Row]] | None = None
    ids: Callable[[OpenFile, Tokenizer], Iterator[Part]] | None = None
    seeks: bool = False  # whether it needs a stream that can go anywhere
