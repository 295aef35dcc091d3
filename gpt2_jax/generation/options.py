"""Says how a sample is drawn. The options mean what transformers' do."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from gpt2_jax import arguments
from gpt2_jax.config.checks import suggestion
from gpt2_jax.errors import UserError

MOST_SAMPLES = MOST_TOKENS = 10**6


@dataclasses.dataclass(frozen=True)
class Options:
    """Holds the options of sampling, which docs/generation.md explains."""

    max_new_tokens: int = 200
    temperature: float = 1.0
    top_k: int = 40
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] | None = ()
    num_samples: int = 1
    seed: int | None = None
    include_prompt: bool = True
    min_new_tokens: int = 0
    raw: bool = False

    def __post_init__(self) -> None:
        arguments.whole("max_new_tokens", self.max_new_tokens, 0, MOST_TOKENS)
        arguments.whole("min_new_tokens", self.min_new_tokens, 0, MOST_TOKENS)
        arguments.number("temperature", self.temperature, 0, 1000)
        arguments.whole("top_k", self.top_k, 0, 2**31 - 1)
        arguments.number("top_p", self.top_p, 0, 1)
        arguments.number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        arguments.whole("num_samples", self.num_samples, 1, MOST_SAMPLES)
        arguments.switch("include_prompt", self.include_prompt)
        arguments.switch("raw", self.raw)
        if self.seed is not None:
            arguments.whole("seed", self.seed, 0, 2**32 - 1)
        if self.min_new_tokens > self.max_new_tokens:
            raise UserError(
                f"min_new_tokens ({self.min_new_tokens:,}) is above max_new_tokens "
                f"({self.max_new_tokens:,}). Raise max_new_tokens too."
            )
        unset = self.stop is None or (isinstance(self.stop, str) and not self.stop)
        stops = () if unset else tuple(arguments.texts("stop", self.stop))
        if not all(stops):
            raise arguments.refusal("stop", self.stop, "some text for each stop")
        object.__setattr__(self, "stop", stops)

    @property
    def stops(self) -> list[str]:
        return list(self.stop or ())


def from_keywords(keywords: Mapping[str, Any]) -> Options:
    """Returns the Options of these keywords, and refuses an unknown one with a suggestion."""
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := sorted(keywords.keys() - known):
        raise UserError(f"There is no option {unknown[0]}. {suggestion(unknown[0], known)}")
    return Options(**keywords)
