"""Keeps all the state of an unfinished sample on the host, so that a cache can be rebuilt."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpt2_jax.generation.options import Options
from gpt2_jax.generation.text import Finish, TextStream
from gpt2_jax.tokenizer import Tokenizer


class Token(NamedTuple):
    """Holds a drawn token.

    Log-probabilities, if asked for, are the model's own before any filter.
    """

    id: int
    logprob: float | None = None
    alternatives: Sequence[tuple[int, float]] = ()  # the likeliest ids and their log-probabilities


class Piece(NamedTuple):
    """Holds what a request has gained. Text that might begin a stop comes later than its tokens."""

    sample: int  # the request's number
    text: str
    finish: Finish | None = None
    tokens: Sequence[Token] = ()  # an end id or a stop's tokens included

    @property
    def last(self) -> bool:
        return self.finish is not None


class Request:
    """Stands for one sample that `Engine.add` has queued.

    Attributes:
        number: counts an engine's requests from 0, and marks this one's pieces.
        drawn: how many tokens it has drawn.
        slid: whether the start of its text has left the model's context.
    """

    def __init__(
        self,
        number: int,
        prompt: Sequence[int],
        options: Options,
        key: tuple[int, int],
        logprobs: int | None,
        tokenizer: Tokenizer,
        context: int,
    ) -> None:
        self.number, self.options, self.key, self.logprobs = number, options, key, logprobs
        self.drawn, self.slid = 0, len(prompt) > context
        self.window = list(prompt[-context:])  # what the model sees; the last is not cached yet
        self.seen = set(prompt) if options.repetition_penalty != 1 else set()
        self._context, self._text = context, TextStream(tokenizer, prompt, options.stops)

    @property
    def steps_left(self) -> int:
        """Returns the steps until the request reaches its limit, or its window has to slide."""
        return min(self.options.max_new_tokens - self.drawn, self._context + 1 - len(self.window))

    def take(self, ids: np.ndarray, logprobs: np.ndarray, likeliest: np.ndarray) -> Piece:
        """Accepts drawn ids up to its end. `logprobs` has the id's own, then `likeliest`'s."""
        text, tokens, options = "", [], self.options
        for step, drawn in enumerate(ids[: self.steps_left].tolist()):
            self.drawn += 1
            self.window.append(drawn)
            if options.repetition_penalty != 1:
                self.seen.add(drawn)
            last, may_stop = (
                self.drawn == options.max_new_tokens,
                self.drawn > options.min_new_tokens,
            )
            text += self._text.add(drawn, last, may_stop)
            if self.logprobs is None:
                tokens.append(Token(drawn))
            else:
                own, *others = logprobs[step, : 1 + self.logprobs].tolist()
                pairs = zip(likeliest[step].tolist(), others, strict=False)
                tokens.append(Token(drawn, own, list(pairs)))
            if self._text.finish:
                break
        return Piece(self.number, text, self._text.finish, tokens)

    def slide(self) -> None:
        """Drops many of the oldest tokens at once, since absolute positions need a new cache."""
        self.window = self.window[-(self._context - max(1, self._context // 4)) :]
        self.slid = True
