"""Makes the files from which transformers gets the same ids, special tokens and settings."""

import json
from collections.abc import Mapping

import tokenizers
from tokenizers import processors

from gpt2_jax.aliases import Json
from gpt2_jax.tokenizer.base import Tokenizer
from gpt2_jax.tokenizer.description import CHAT_TEMPLATE, GENERATION


def transformers_files(
    tokenizer: Tokenizer,
    backend: tokenizers.Tokenizer,
    class_name: str,
    context: int | None,
    dialogue: Mapping[str, str] | None,
) -> dict[str, bytes]:
    """Returns the files by name. `backend` gives the ids of `tokenizer`, and is left as it is."""
    settings = tokenizer.settings
    if tokenizer.prefix:
        backend = tokenizers.Tokenizer.from_str(backend.to_str())
        backend.post_processor = _starting_with(tokenizer)
    limit = min(filter(None, (settings.max_length, context)), default=None)
    config = {
        "tokenizer_class": class_name,
        **tokenizer.special_tokens(),
        **({"model_max_length": limit} if limit else {}),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    ids = tokenizer.config_ids() | {"pad_token_id": tokenizer.pad_id}
    files = {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": _json(config),
        GENERATION: _json(settings.generation | ids),
    }
    if template := tokenizer.chat_template(dialogue):
        files[CHAT_TEMPLATE] = template.encode()
    return files


def _starting_with(tokenizer: Tokenizer) -> processors.PostProcessor:
    # No end follows, as it does in BERT's own: a prompt is to be continued.
    ids = list(tokenizer.prefix)
    start = {"id": "start", "ids": ids, "tokens": [tokenizer.token(i) for i in ids]}
    return processors.TemplateProcessing("start $A", "start $A $B:1", [start])


def _json(value: Json) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
