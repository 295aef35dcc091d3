"""Holds what a model says about its tokens, beyond the ids that a text gets."""

import dataclasses
import json
import zlib

from gpt2_jax.aliases import Json

OTHER_NAMES = "additional_special_tokens"


@dataclasses.dataclass(frozen=True)
class Settings:
    """Holds the tokens' roles. The defaults are GPT-2's, whose end-of-text token plays them all."""

    start_id: int | None = None
    pad_id: int | None = None
    # Besides end-of-text, these end a sample.
    other_end_ids: tuple[int, ...] = ()
    # Every text begins with these, as BERT's does with [CLS].
    prefix: tuple[int, ...] = ()
    # `<|endoftext|>` has an id of its own, though another token ends a document.
    keeps_endoftext: bool = False
    chat_template: str | None = None
    # The rest is only handed on to exports: transformers' names for tokens (`unk_token`,
    # `additional_special_tokens`), its limit on a text, and its sampling settings.
    names: Json = dataclasses.field(default_factory=dict)
    max_length: int | None = None
    generation: Json = dataclasses.field(default_factory=dict)

    def to_record(self) -> Json:
        """Returns only what differs from the defaults, with a checksum if anything does."""
        default = dataclasses.asdict(Settings())
        record = {k: v for k, v in dataclasses.asdict(self).items() if v != default[k]}
        return record and record | {"crc32": _checksum(record)}

    @classmethod
    def from_record(cls, record: Json) -> "Settings":
        fields: Json = {k: tuple(v) if isinstance(v, list) else v for k, v in record.items()}
        if fields.pop("crc32") != _checksum(fields):
            raise ValueError("its settings fail their checksum")
        return cls(**fields)


def _checksum(fields: Json) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
