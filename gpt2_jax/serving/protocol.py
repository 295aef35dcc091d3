"""Defines the request bodies of the routes: OpenAI's, with a few parameters of our own."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from gpt2_jax import arguments
from gpt2_jax.aliases import Json
from gpt2_jax.generation.decoding import MOST_ALTERNATIVES
from gpt2_jax.generation.options import Options
from gpt2_jax.serving import limits
from gpt2_jax.serving.limits import Refusal

Ids = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=limits.STOPS)]
NewTokens = Annotated[int, Field(ge=0, le=limits.NEW_TOKENS)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
TextsField = (
    str
    | Annotated[list[str], Field(min_length=1, max_length=limits.INPUTS)]
    | Ids
    | Annotated[list[Ids], Field(min_length=1, max_length=limits.INPUTS)]
)

# Clients send these by default, so each is accepted at the value at which it has no effect.
_NEUTRAL = {
    "frequency_penalty": "0, and use repetition_penalty",
    "presence_penalty": "0, and use repetition_penalty",
    "logit_bias": "{}",
    "best_of": "1",
    "suffix": '""',
    "tools": "[]",
    "tool_choice": '"none"',
    "response_format": '{"type": "text"}',
}
_TEXTS = f"a text, a list of ids, or a list of 1 to {limits.INPUTS} of either"
# These parameters have several forms, so pydantic's error about any one form would mislead.
_FORMS = {
    "prompt": _TEXTS,
    "input": _TEXTS,
    "stop": f"up to {limits.STOPS} texts of 1 to {limits.STOP_CHARACTERS} characters",
    "content": 'a text, or a list of {"type": "text", "text": ...}',
    "inputs": f"a list of 1 to {limits.INPUTS} texts or objects",
}


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}


class _OpenAI(_Body):
    model: str | None = Field(None, description="Any name: there is one model.")
    user: str | None = None


class StreamOptions(_Body):
    include_usage: bool | None = False


class Sampling(_OpenAI):
    n: Annotated[int, Field(ge=1, le=limits.SAMPLES)] | None = 1
    temperature: Annotated[float, Field(ge=0, le=1000)] | None = 1
    top_p: Annotated[float, Field(ge=0, le=1)] | None = 1
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = 0
    repetition_penalty: Annotated[float, Field(ge=0.001, le=1000)] | None = 1
    min_tokens: NewTokens | None = 0
    stop: Stop | Stops | None = None
    seed: int | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None

    def options(self, max_tokens: int) -> Options:
        if (self.min_tokens or 0) > max_tokens:
            raise Refusal(400, f"min_tokens is above max_tokens, {max_tokens}.", "min_tokens")
        alike = {"temperature", "top_p", "top_k", "repetition_penalty", "stop"}
        return Options(
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens or 0,
            num_samples=self.n or 1,
            seed=None if self.seed is None else self.seed % 2**32,
            **self.model_dump(include=alike),
        )


class Completion(Sampling):
    prompt: TextsField | None = None
    row: dict[str, str] | None = Field(None, description="Fills the model's template.")
    raw: bool | None = Field(False, description="Continues the prompt as given, with no template.")
    max_tokens: NewTokens | None = 16
    logprobs: Alternatives | None = None
    echo: bool | None = False
    best_of: Annotated[int, Field(ge=1, le=1)] | None = None
    suffix: Literal[""] | None = None


class TextFormat(_Body):
    type: Literal["text"]


class TextPart(TextFormat):
    text: str


class ChatMessage(_Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    # A client may send an earlier reply back with all the empty fields of its message type.
    name: None = None
    refusal: None = None
    audio: None = None
    function_call: None = None
    tool_calls: Annotated[list[Json], Field(max_length=0)] | None = None
    annotations: Annotated[list[Json], Field(max_length=0)] | None = None

    def plain(self) -> dict[str, str]:
        parts = self.content
        text = parts if isinstance(parts, str) else "".join(part.text for part in parts)
        return {"role": self.role.replace("developer", "system"), "content": text}


class Chat(Sampling):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=limits.MESSAGES)]
    max_tokens: NewTokens | None = None
    max_completion_tokens: NewTokens | None = None
    logprobs: bool | None = False
    top_logprobs: Alternatives | None = None
    tools: Annotated[list[Json], Field(max_length=0)] | None = None
    tool_choice: Literal["none"] | None = None
    response_format: TextFormat | None = None


class Embedding(_OpenAI):
    input: TextsField
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = Field(None, description="Only the model's own width.")
    pooling: Literal["last", "mean"] | None = "last"


class PredictionBody(_Body):
    inputs: Annotated[list[str | Json], Field(min_length=1, max_length=limits.INPUTS)]


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: Problem


def refusal(errors: Sequence[Mapping[str, Any]]) -> Refusal:
    """Returns a refusal that explains the first of pydantic's errors about a body."""
    error = errors[0]
    path = [str(part)[:80] for part in error["loc"][1:]]
    if not path:
        return Refusal(400, "The body must be a JSON object.")
    if error["type"] == "extra_forbidden":
        name = ".".join(path)
        message = f"This server cannot honour the parameter {name}. Leave it out."
        return Refusal(400, message, name, "unsupported_parameter")
    if (name := path[0]) in _NEUTRAL:
        message = f"This server cannot honour {name}. Leave it out, or give {_NEUTRAL[name]}."
        return Refusal(400, message, name, "unsupported_parameter")
    if error["type"] == "missing":
        return Refusal(400, f"{'.'.join(path)} is missing. Add it.", ".".join(path))
    for end, part in enumerate(path, 1):
        if part in _FORMS:
            name = ".".join(path[:end])
            return Refusal(400, f"{name} must be {_FORMS[part]}.", name)
    name, value = ".".join(path), arguments.shown(error["input"])
    return Refusal(400, f"{name} cannot be {value}. {error['msg']}.", name)
