"""Writes the adapters of a run as peft saves them."""

import json
from pathlib import Path

import numpy as np

from gpt2_jax.errors import UserError, notice
from gpt2_jax.model.config import ModelConfig, tensor_shapes
from gpt2_jax.weights import card, casting, hub, releases, state_dict
from gpt2_jax.weights.base import Base
from gpt2_jax.weights.containers import safetensors_file
from gpt2_jax.weights.formats import (
    huggingface_config,
    huggingface_heads,
    peft_config,
    peft_tensors,
)
from gpt2_jax.weights.source import ReadTensor, Source

_TASK_TYPES = {"": "CAUSAL_LM", "sequence": "SEQ_CLS", "token": "TOKEN_CLS", "choice": None}


def write(source: Source, folder: Path, dtype: str | None) -> None:
    apart = source.unmerged
    if not (apart and apart.base):
        raise UserError(
            f"peft holds the adapters of a run with lora.rank above 0, and {source.name} is no "
            "such run. Choose huggingface, which holds the whole model."
        )
    shape, tokenizer, task = apart.shape, source.prompt_tokenizer(), source.task
    # These refuse what transformers cannot hold.
    huggingface_heads.build(source, huggingface_config.build(source.shape.headless())["model_type"])
    first = min(apart.base.tokens, tokenizer.vocab_size - len(tokenizer.added_tokens))
    ids = list(range(first, tokenizer.vocab_size))
    rows = dict.fromkeys(("wte", huggingface_heads.as_held(shape).output_table), ids) if ids else {}
    whole = [name for name in tensor_shapes(shape) if name.startswith("head/")]
    if task and task.declared.problem == "regression":
        whole += ["ln_f/g", "ln_f/b"]  # the last norm holds the targets' mean
    with casting.cast(huggingface_heads.folded(apart), dtype).open() as read:
        tensors = _adapters(shape, read) | _modules(shape, read, whole)
        tensors |= {table + peft_tensors.ROWS: read(table)[ids] for table in sorted(rows)}
    outside = ("lm_head", *huggingface_heads.NAMES.values())
    tensors = {
        peft_tensors.PREFIX + state_dict.BODY * (not name.startswith(outside)) + name: tensor
        for name, tensor in tensors.items()
    }
    safetensors_file.write(
        folder / peft_config.WEIGHTS,
        {name: x.shape for name, x in tensors.items()},
        tensors.__getitem__,
    )
    base, _, revision = _on_hub(apart.base).partition("@")
    config = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES[shape.head],
        "base_model_name_or_path": base or None,
        "revision": revision or None,
        "inference_mode": True,
        "r": shape.lora_rank,
        "lora_alpha": shape.lora_alpha,
        "target_modules": _modules_of(shape, [f"h0/{x}/w" for x in shape.lora_targets], "h.0."),
        "fan_in_fan_out": not peft_tensors.layout_of(shape)("h0/mlp/c_fc/w").transposed,
        "modules_to_save": _modules_of(shape, whole) or None,
        **({"trainable_token_indices": rows if len(rows) > 1 else ids} if rows else {}),
    }
    extras = {
        "base": card.public_name(apart.base.name),
        "base_fingerprint": apart.base.fingerprint(),
        "template": source.template,
        "start_token": source.exports_start_token,
        "task": task and task.to_record(),
    }
    for name, content in tokenizer.huggingface_files(shape.n_ctx, source.template).items():
        (folder / name).write_bytes(content)
    for name, record in ((peft_config.FILE, config), (peft_config.EXTRAS, extras)):
        (folder / name).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def _adapters(shape: ModelConfig, read: ReadTensor) -> dict[str, np.ndarray]:
    """GPT-Neo has q, k and v apart: each gets the one lora_A, and its part of lora_B."""
    layout, tensors = peft_tensors.layout_of(shape), {}
    for scope in (f"h{i}/{x}" for i in range(shape.n_layer) for x in shape.lora_targets):
        modules = [name.removesuffix(".weight") for name in layout(f"{scope}/w").names]
        ups = np.split(read(f"{scope}/lora_b"), len(modules), -1)
        for module, up in zip(modules, ups, strict=True):
            tensors[module + peft_tensors.DOWN] = read(f"{scope}/lora_a").T
            tensors[module + peft_tensors.UP] = up.T
    return tensors


def _modules(shape: ModelConfig, read: ReadTensor, names: list[str]) -> dict[str, np.ndarray]:
    parts = {name: peft_tensors.layout_of(shape)(name) for name in names}
    return {x.names[0]: read(name).T if x.transposed else read(name) for name, x in parts.items()}


def _modules_of(shape: ModelConfig, names: list[str], prefix: str = "") -> list[str]:
    theirs = (part for name in names for part in peft_tensors.layout_of(shape)(name).names)
    return sorted({name.removeprefix(prefix).rpartition(".")[0] for name in theirs})


def _on_hub(base: Base) -> str:
    """Returns the base's Hub id, with its revision, or nothing if the base is the user's own.

    A path would tell of the user's machine, and peft would take a bare name for a Hub id.
    """
    if release := releases.find(base.name):
        return releases.repository(release).name
    if hub.is_id(base.name):
        return base.name
    notice(
        f"The adapter's base is not on the Hub, so the export does not say where it is. To load "
        f"it, give --base={base.place}, or give peft that model in the format huggingface."
    )
    return ""
