"""Turns tokens into text as they come: whole characters, no markers, nothing past a stop."""

from collections.abc import Sequence
from typing import Literal

from gpt2_jax.tokenizer import END_OF_TEXT, Tokenizer

# gpt-2-simple's models spell both markers out in ordinary tokens.
START_OF_TEXT = "<|startoftext|>"
_BROKEN = "\N{REPLACEMENT CHARACTER}"

# The model ended its text, wrote a stop, or reached `max_new_tokens`.
Finish = Literal["end", "stop", "length"]


def without_markers(text: str) -> str:
    return text.replace(START_OF_TEXT, "").replace(END_OF_TEXT, "")


class TextStream:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, [*stops, END_OF_TEXT]
        self._ends, self._silent = tokenizer.end_ids, tokenizer.silent_ids
        # Some tokenizers decode the start of a text differently, so a token is decoded in context.
        self._context = list(prompt[-4:])
        self._pending: list[int] = []  # tokens that end inside a character
        self._held = ""  # text that may be the start of a stop or a marker
        self.finish: Finish | None = None

    def add(self, token: int, last: bool, may_stop: bool = True) -> str:
        """Returns the text that is now certain.

        Without `may_stop`, a stop that ends here is plain text.
        """
        self.finish = "end" if token in self._ends else "length" if last else None
        self._pending += [token] * (token not in self._silent)
        known = len(self._tokenizer.decode(self._context))
        new = self._tokenizer.decode(self._context + self._pending)[known:]
        if new.endswith(_BROKEN) and not self.finish:
            return ""
        self._context, self._pending = self._pending or self._context, []
        # A character that the limit on tokens cut in half is left out.
        text = (self._held + new.rstrip(_BROKEN)).replace(START_OF_TEXT, "")
        if not may_stop:
            text = without_markers(text)
        elif stops := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            place, stop = min(stops)
            self.finish = "end" if stop == END_OF_TEXT else "stop"
            return text[:place]
        if self.finish:
            return text[: _unfinished(text, [START_OF_TEXT, END_OF_TEXT], least=3)]
        cut = _unfinished(text, [START_OF_TEXT, *self._stops], least=1)
        self._held = text[cut:]
        return text[:cut]


def _unfinished(text: str, words: Sequence[str], least: int) -> int:
    """Where the longest end of `text` starts that has `least` characters and is part of a word."""
    for start in range(len(text) - least + 1):
        end = text[start:]
        if any(word.startswith(end) and word != end for word in words):
            return start
    return len(text)
