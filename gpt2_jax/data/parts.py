"""Defines the options that every reader takes, and the document parts that reading yields."""

import dataclasses
import enum
from typing import NamedTuple

import numpy as np

# Bits of a token's flags. Only data with a loss mask has flags.
LEARNED = 1
EXCHANGE_START = 2
DOCUMENT_START = 4


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """Holds the keys of `data` that say how to read, and which split of a source to take."""

    encoding: str = "utf-8"
    documents: str = "file"
    column: str = ""
    prompt_column: str = ""
    held_out: bool = False
    columns: str = ""
    template: str = ""
    encoding_errors: str = "strict"
    skip_bad_rows: bool = False
    token_dtype: str = ""
    examples: bool = False

    @property
    def names(self) -> list[str]:
        """Returns the column names listed in `columns`."""
        return [name.strip() for name in self.columns.split(",")] if self.columns else []


class Then(enum.Enum):
    """Says what follows a part."""

    MORE = enum.auto()  # the rest of the same text, to be encoded as one with it
    NEXT = enum.auto()  # another part, encoded on its own
    END = enum.auto()  # the end of the document


class Part(NamedTuple):
    """Holds a document or a piece of one, as text or as token ids."""

    content: str | np.ndarray
    then: Then = Then.END
    # None without a loss mask. LEARNED goes to all of its tokens, the other bits to the first.
    flags: int | None = None
