"""Checks what a model must satisfy, whichever format it comes in."""

import re
from collections.abc import Mapping

from gpt2_jax.errors import Damaged, UserError
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.tokenizer import Tokenizer

LIMITS = {
    "n_layer": 1 << 10,
    "n_head": 1 << 10,
    "n_embd": 1 << 16,
    "n_ctx": 1 << 20,
    "n_vocab": 1 << 21,
}
MAX_INNER = 1 << 20
_DIALOGUE = ("persona", "user", "before_reply", "reply")


def check_limits(where: str, sizes: Mapping[str, int]) -> None:
    """Refuses sizes that were read off the tensors and pass our limits."""
    for field, size in sizes.items():
        if not 1 <= size <= LIMITS[field]:
            raise Damaged(
                f"{where} claims an {field} of {size:,}, outside 1 to {LIMITS[field]:,}. "
                "Check that it is a GPT-2 checkpoint."
            )


def checked_size(where: str, key: str, value: object, limit: int) -> int:
    """Returns `value` as a whole number from 1 to `limit`, or refuses it."""
    # What comes from a pickle may be too deep or too large to print.
    small = isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 1 << 64)
    match = re.fullmatch(r"([1-9]\d{0,9})(\.0)?", str(value)) if small else None
    if not match or int(match[1]) > limit:
        found = f"{value!r:.40}" if small else "missing" if value is None else "no such number"
        raise UserError(
            f"In {where}, {key} is {found}. Set it to the model's own value, "
            f"a whole number from 1 to {limit:,}."
        )
    return int(match[1])


def checked_shape(where: str, sizes: Mapping[str, object], keys: Mapping[str, str]) -> ModelConfig:
    """Returns the ModelConfig of valid `sizes`.

    `keys` gives the names that `where` spells another way.
    """
    shape = ModelConfig.from_record(
        {
            field: checked_size(where, keys.get(field, field), sizes.get(field), limit)
            for field, limit in LIMITS.items()
        }
    )
    if shape.n_embd % shape.n_head:
        raise UserError(
            f"In {where}, n_head ({shape.n_head}) does not divide n_embd ({shape.n_embd}). "
            "Set both to the model's own values."
        )
    return shape


def check_tensors(
    where: str,
    found: Mapping[str, tuple[int, ...]],
    expected: Mapping[str, tuple[int, ...]],
    settings: str,
) -> None:
    """Compares names and shapes. `settings` names what the expected ones come from."""
    fix = f"Check that the weights are complete and that they belong to {settings}."
    if missing := [name for name in expected if name not in found]:
        raise Damaged(f"{where} lacks the tensor {_some(missing)}. {fix}")
    for name, dims in expected.items():
        if found[name] != dims:
            raise UserError(
                f"In {where}, {name} has the shape {list(found[name])}, where {list(dims)} is "
                f"expected. {fix}"
            )
    if extra := [name for name in found if name not in expected]:
        raise UserError(
            f"{where} holds the tensor {_some(extra)}, which a GPT-2 of this size does not have, "
            f"so it would compute something else here. {fix}"
        )


def checked_tokenizer(where: str, tokenizer: Tokenizer, shape: ModelConfig) -> Tokenizer:
    """Returns the tokenizer, unless it has more tokens than the embedding has rows."""
    if tokenizer.vocab_size > shape.n_vocab:
        raise UserError(
            f"The vocabulary of {where} has {tokenizer.vocab_size:,} tokens, but the embedding "
            f"has only {shape.n_vocab:,} rows. Put the model's own tokenizer files there."
        )
    return tokenizer


def checked_template(where: str, template: object) -> dict[str, str] | None:
    """Returns the template if it is one for rows, or has all parts of one for dialogues."""
    if template is None:
        return None
    if not (isinstance(template, dict) and all(isinstance(x, str) for x in template.values())):
        raise UserError(f"The template in {where} must be an object of strings, or absent.")
    if not template or "row" in template:
        return template or None
    faults = [f"lacks {part}" for part in _DIALOGUE if part not in template]
    faults += [
        f"has no {{text}} in {part}"
        for part in ("persona", "user", "reply")
        if "{text}" not in template.get(part, "{text}")
    ]
    if faults:
        raise UserError(
            f"The dialogue template in {where} {' and '.join(faults)}. Restore it from a copy of "
            "the model, or remove it."
        )
    return template


def _some(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
