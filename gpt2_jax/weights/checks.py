"""What a model must satisfy, whichever format it comes in."""

import re
from collections.abc import Mapping
from typing import Any

from gpt2_jax.errors import Damaged, UserError
from gpt2_jax.model.shape import Shape
from gpt2_jax.tokenizer import Tokenizer

LIMITS = {
    "n_layer": 1 << 10,
    "n_head": 1 << 10,
    "n_embd": 1 << 16,
    "n_ctx": 1 << 20,
    "n_vocab": 1 << 21,
}


def check_limits(where: str, sizes: Mapping[str, int]) -> None:
    """For sizes that are read off the tensors."""
    for field, size in sizes.items():
        if not 1 <= size <= LIMITS[field]:
            raise Damaged(
                f"{where} claims an {field} of {size:,}, outside 1 to {LIMITS[field]:,}. "
                "Check that it is a GPT-2 checkpoint."
            )


def checked_shape(where: str, sizes: Mapping[str, Any], keys: Mapping[str, str]) -> Shape:
    """`sizes` has the fields of a Shape; `keys` gives those that `where` spells another way."""
    for field, limit in LIMITS.items():
        value = sizes.get(field)
        if (
            not (match := re.fullmatch(r"([1-9]\d{0,9})(\.0)?", str(value)))
            or int(match[1]) > limit
        ):
            found = "is missing" if value is None else f"is {value!r:.40}"
            raise UserError(
                f"In {where}, {keys.get(field, field)} {found}. Set it to the model's own value, "
                f"a whole number from 1 to {limit:,}."
            )
    shape = Shape(**{field: int(float(sizes[field])) for field in LIMITS})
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


def checked_tokenizer(where: str, tokenizer: Tokenizer, shape: Shape) -> Tokenizer:
    if tokenizer.vocab_size > shape.n_vocab:
        raise UserError(
            f"The vocabulary of {where} has {tokenizer.vocab_size:,} tokens, but the embedding "
            f"has only {shape.n_vocab:,} rows. Put the model's own tokenizer files there."
        )
    return tokenizer


def checked_template(where: str, template: Any) -> dict[str, str] | None:
    if template is None or (
        isinstance(template, dict) and all(isinstance(part, str) for part in template.values())
    ):
        return template
    raise UserError(f"The dialogue template in {where} must be an object of strings, or absent.")


def _some(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
