"""Decides which tokens start, end and pad a text, from a model's files, which may disagree."""

import dataclasses
from collections.abc import Mapping

from gpt2_jax.aliases import Json
from gpt2_jax.tokenizer import chat_template
from gpt2_jax.tokenizer.base import END_OF_TEXT, Tokenizer, looks_like_marker
from gpt2_jax.tokenizer.description import Description
from gpt2_jax.tokenizer.settings import OTHER_NAMES, Settings

_END_NAMES = (END_OF_TEXT, "</s>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]")
# transformers' default for every id, so models with their own vocabulary often keep it by mistake.
_GPT2_END = 50256
# What transformers writes into every generation_config.json.
_NO_SETTINGS = ("transformers_version", "use_cache", "output_attentions", "output_hidden_states")


def end_token(ids: Mapping[str, int], described: Description, eot_id: int | None) -> str:
    """Returns the token that ends a document. An id counts only if it names a marker."""
    given = [eot_id, *_ids(described.config, "eos"), *_ids(described.generation, "eos")]
    special = {token.content for token in (*described.named.values(), *described.others)}
    by_id = {i: name for name, i in ids.items() if i in given}
    names = [by_id[i] for i in given if i in by_id]
    names = [name for name in names if looks_like_marker(name) or name in special]
    names += [token.content for role, token in described.named.items() if role == "eos_token"]
    return next((name for name in [*names, *_END_NAMES] if name in ids), END_OF_TEXT)


def settled(tokenizer: Tokenizer, described: Description, prefix: tuple[int, ...]) -> Tokenizer:
    """Returns the tokenizer with all that the files say and that it would not assume."""
    markers = {name: i for i, name in tokenizer.markers.items()}
    names: Json = {r: t.content for r, t in described.named.items() if t.content in markers}

    def candidates(role: str) -> list[int]:
        given = _ids(described.generation, role) or _ids(described.config, role)
        given = [i for i in given if 0 <= i < tokenizer.vocab_size]
        given = [i for i in given if i != _GPT2_END or tokenizer.is_marker(i)]
        return given + [markers[names[key]] for key in (f"{role}_token",) if key in names]

    def unless_end(ids: list[int]) -> int | None:
        return ids[0] if ids and ids[0] != tokenizer.eot_id else None

    settings = Settings(
        start_id=unless_end([*candidates("bos"), *prefix]),
        pad_id=unless_end(candidates("pad")),
        other_end_ids=tuple(i for i in dict.fromkeys(candidates("eos")) if i != tokenizer.eot_id),
        prefix=prefix,
        keeps_endoftext=markers.get(END_OF_TEXT, tokenizer.eot_id) != tokenizer.eot_id,
        max_length=_max_length(described),
        generation={
            key: value
            for key, value in described.generation.items()
            if key not in (*_NO_SETTINGS, "bos_token_id", "eos_token_id", "pad_token_id")
            and not key.startswith("_")
            and value is not None
        },
    )
    tokenizer = tokenizer.with_settings(settings)
    assumed = tokenizer.special_tokens()
    names = {role: name for role, name in names.items() if name != assumed.get(role)}
    if others := [token.content for token in described.others if token.content in markers]:
        names[OTHER_NAMES] = others
    # The template that an export of ours carries is written again from its config.json.
    ours = (
        chat_template.is_ours(described.chat_template) and "gpt2_jax_template" in described.config
    )
    template = None if ours else described.chat_template or None
    return tokenizer.with_settings(
        dataclasses.replace(settings, names=names, chat_template=template)
    )


def _ids(config: Json, role: str) -> list[int]:
    value = config.get(f"{role}_token_id")
    return [i for i in (value if isinstance(value, list) else [value]) if type(i) is int]


def _max_length(described: Description) -> int | None:
    """Only a limit below the model's context says anything."""
    limit, config = described.options.get("model_max_length"), described.config
    context = config.get("max_position_embeddings") or config.get("n_positions")
    below = isinstance(limit, int) and isinstance(context, int) and 0 < limit < context
    return limit if below else None
