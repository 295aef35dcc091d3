"""transformers' config.json, to and from a Shape."""

from typing import Any

from gpt2_jax.errors import UserError
from gpt2_jax.model.shape import Shape
from gpt2_jax.weights import checks

TEMPLATE = "gpt2_jax_template"

# transformers takes any of these spellings; the first one present wins.
_SIZE_KEYS = {
    "n_layer": ("num_hidden_layers", "n_layer"),
    "n_head": ("num_attention_heads", "n_head"),
    "n_embd": ("hidden_size", "n_embd"),
    "n_ctx": ("max_position_embeddings", "n_positions", "n_ctx"),
    "n_vocab": ("vocab_size",),
}
# The options that change the result, with the values that we compute. The first is the default.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2",),
    "architectures": (["GPT2LMHeadModel"], ["GPT2DoubleHeadsModel"], ["GPT2Model"], None),
    "activation_function": (
        "gelu_new",
        "gelu_fast",
        "gelu_accurate",
        "gelu_pytorch_tanh",
        "gelu_python_tanh",
    ),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
    "pruned_heads": ({}, None),
    "quantization_config": (None,),
    "auto_map": (None, {}),
}


def read_shape(where: str, config: dict[str, Any]) -> Shape:
    """Refuses a model that is not the GPT-2 which we compute."""
    for key, values in _SUPPORTED.items():
        _require(where, config, key, values)
    keys = {
        field: next((key for key in spellings if key in config), spellings[-1])
        for field, spellings in _SIZE_KEYS.items()
    }
    shape = checks.checked_shape(
        where, {field: config.get(key) for field, key in keys.items()}, keys
    )
    _require(where, config, "n_inner", (4 * shape.n_embd, None))
    return shape


def build(shape: Shape, eot_id: int, dtype: str, template: dict[str, str] | None) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": shape.n_layer,
        "n_head": shape.n_head,
        "n_embd": shape.n_embd,
        "n_positions": shape.n_ctx,
        "n_ctx": shape.n_ctx,
        "vocab_size": shape.n_vocab,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "bos_token_id": eot_id,
        "eos_token_id": eot_id,
        "dtype": dtype,
        **({TEMPLATE: template} if template else {}),
    }


def _require(where: str, config: dict[str, Any], key: str, values: tuple[Any, ...]) -> None:
    if key in config and config[key] not in values:
        raise UserError(
            f"{where} sets {key} to {config[key]!r:.80}, which gpt2_jax does not compute. It runs "
            f"plain GPT-2, where that is {values[0]!r}. Use transformers for this model."
        )
