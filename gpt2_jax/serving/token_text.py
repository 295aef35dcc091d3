"""Spells single tokens and finds their offsets, as OpenAI's log-probabilities show them."""

import codecs
import contextlib
import re
from collections.abc import Iterable

from gpt2_jax.tokenizer import Tokenizer

# A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_OTHERS)}


class Spelling:
    """Gives the bytes and the text of single tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._before = tokenizer.encode("a")  # some vocabularies drop the space that starts a text
        self._known: dict[int, bytes] = {}

    def utf8(self, i: int) -> bytes:
        """Returns a token's bytes, which may be only part of a character."""
        if i not in self._known:
            self._known[i] = self._utf8(i)
        return self._known[i]

    def _utf8(self, i: int) -> bytes:
        decode, spelled = self._tokenizer.decode, self._tokenizer.token(i)
        text = decode([*self._before, i])[len(decode(self._before)) :]
        if "\N{REPLACEMENT CHARACTER}" in text:
            if match := re.fullmatch(r"<0x(\w\w)>", spelled):
                return bytes.fromhex(match[1])
            with contextlib.suppress(KeyError):
                return bytes(_BYTES[letter] for letter in spelled)
        return text.encode()

    def text(self, i: int) -> str:
        r"""Returns a token's text. A partial character reads "bytes:\xe2\x80", to stay distinct."""
        try:
            return self.utf8(i).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.utf8(i))


class Offsets:
    """Tracks where each token of a text begins, in characters."""

    def __init__(self, spelling: Spelling, start: int) -> None:
        self._spelling, self._next = spelling, start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, ids: Iterable[int]) -> list[int]:
        """Returns the offsets of `ids`, which follow the tokens of the previous call."""
        starts = []
        for i in ids:
            starts.append(self._next)
            self._next += len(self._decoder.decode(self._spelling.utf8(i)))
        return starts
