"""Turns tokens into text as they come: whole characters, no markers, nothing past a stop."""

from collections.abc import Sequence

from gpt2_jax.tokenizer import END_OF_TEXT, Tokenizer

# gpt-2-simple's models spell both markers out in ordinary tokens.
START_OF_TEXT = "<|startoftext|>"
_BROKEN = "\N{REPLACEMENT CHARACTER}"


def without_markers(text: str) -> str:
    return text.replace(START_OF_TEXT, "").replace(END_OF_TEXT, "")


class TextStream:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, [*stops, END_OF_TEXT]
        # Some tokenizers decode the start of a text differently, so a token is decoded in context.
        self._context = list(prompt[-4:])
        self._pending: list[int] = []  # tokens that end inside a character
        self._held = ""  # text that may be the start of a stop or a marker
        self.done = False

    def add(self, token: int, last: bool) -> str:
        """The text that is now certain."""
        self.done = last or token == self._tokenizer.eot_id
        self._pending += [token] * (token != self._tokenizer.eot_id)
        known = len(self._tokenizer.decode(self._context))
        new = self._tokenizer.decode(self._context + self._pending)[known:]
        if new.endswith(_BROKEN) and not self.done:
            return ""
        self._context, self._pending = self._pending, []
        # A character that the limit on tokens cut in half is left out.
        text = (self._held + new.rstrip(_BROKEN)).replace(START_OF_TEXT, "")
        if stops := [text.index(stop) for stop in self._stops if stop in text]:
            self.done = True
            return text[: min(stops)]
        if self.done:
            return text[: _unfinished(text, [START_OF_TEXT, END_OF_TEXT], least=3)]
        cut = _unfinished(text, [START_OF_TEXT, *self._stops], least=1)
        self._held = text[cut:]
        return text[:cut]


def _unfinished(text: str, words: Sequence[str], least: int) -> int:
    """Where the longest end of `text` starts that begins a word and has `least` characters."""
    ends = range(len(text) - least + 1)
    return next((i for i in ends if any(word.startswith(text[i:]) for word in words)), len(text))
