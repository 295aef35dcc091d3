"""Records what a run with adapters knows of the frozen model under them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from gpt2_jax.aliases import Json
from gpt2_jax.model.config import ModelConfig


@dataclasses.dataclass(frozen=True)
class Base:
    name: str  # a size, a Hub id or an absolute path
    shape: ModelConfig
    tokens: int  # of its own tokenizer
    fingerprint: Callable[[], str]  # cheap once the weights have been read
    own_base: str = ""  # if it is an adapter itself
    kept: str = ""  # the folder in which the run keeps a copy, if it does

    @property
    def place(self) -> str:
        """Returns the SOURCE that it is read from."""
        return self.kept or self.name

    def to_record(self) -> Json:
        facts = {"name": self.name, "tokens": self.tokens, "own_base": self.own_base}
        return facts | {"shape": self.shape.to_record(), "fingerprint": self.fingerprint()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Base":
        shape, fingerprint = ModelConfig.from_record(record["shape"]), record["fingerprint"]
        return cls(record["name"], shape, record["tokens"], lambda: fingerprint, record["own_base"])
