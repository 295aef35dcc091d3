"""Reads peft's adapter_config.json, and refuses the options that we do not compute."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpt2_jax.aliases import Json
from gpt2_jax.errors import UserError

FILE = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
EXTRAS = "gpt2_jax.json"  # apart, since peft warns of keys that it does not know

# These have no bearing on a trained adapter, or their effect is plain from its tensors.
_HARMLESS = {
    *("peft_version", "auto_mapping", "inference_mode", "lora_dropout", "fan_in_fan_out"),
    *("r", "rank_pattern", "bias", "target_modules", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "megatron_core", "qalora_group_size"),
    *("eva_config", "runtime_config", "merge_weights", "ensure_weight_tying"),
}
_READ = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "lora_alpha", "use_rslora"),
    *("modules_to_save", "trainable_token_indices", "init_lora_weights"),
}
# The other ways to begin, such as "pissa", change the base too.
_FIRST_VALUES = (True, False, None, "gaussian", "eva", "orthogonal")
_TASKS = (None, "CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION")
MERGE_IT = "Merge it into its base with peft's merge_and_unload, save that, and name it instead."


class AdapterConfig(NamedTuple):
    base: str  # a Hub id, perhaps with its revision, or a path; empty if none is named
    alpha: float
    stabilized: bool  # the scale falls with the root of the rank
    rows: dict[str, list[int]]  # the ids of trained tokens, for each table
    is_language: bool  # it was trained without a head
    copies_wte: bool  # it trained a copy, which lm_head follows only if that is stored too

    def scale(self, rank: int) -> float:
        return self.alpha / (math.sqrt(rank) if self.stabilized else rank)


def read(where: str, config: Mapping[str, Any]) -> AdapterConfig:
    """Returns an adapter's settings, or refuses one that is not plain LoRA."""
    if (kind := config.get("peft_type")) != "LORA":
        raise UserError(f"{where} has peft_type={kind!r:.40}, and only LORA is read. {MERGE_IT}")
    unknown = [key for key in config if config[key] and key not in _HARMLESS | _READ]
    unknown += ["init_lora_weights"] * (config.get("init_lora_weights") not in _FIRST_VALUES)
    unknown += ["task_type"] * (config.get("task_type") not in _TASKS)
    if unknown:
        named = " and ".join(f"{key:.40}={config[key]!r:.40}" for key in unknown[:3])
        raise UserError(f"{where} has {named}, which gpt2_jax does not compute. {MERGE_IT}")

    def value(key: str, kind: Any, default: Any) -> Any:
        found = default if config.get(key) is None else config[key]
        if not isinstance(found, kind):
            raise _wrong(where, key)
        return found

    base, revision = value("base_model_name_or_path", str, ""), value("revision", str, "")
    if not (base + revision).isprintable():
        raise _wrong(where, "base_model_name_or_path")
    if not abs(alpha := value("lora_alpha", int | float, 8)) < 1e30:
        raise _wrong(where, "lora_alpha")
    copies = any(str(name).endswith("wte") for name in value("modules_to_save", list, []))
    return AdapterConfig(
        base=f"{base}@{revision}" if base and revision else base,
        alpha=alpha,
        stabilized=value("use_rslora", bool, False),
        rows=_rows(where, value("trainable_token_indices", list | dict, {})),
        is_language=config.get("task_type") == "CAUSAL_LM",
        copies_wte=copies,
    )


def _rows(where: str, given: list[Any] | Json) -> dict[str, list[int]]:
    tables = {"wte": given} if isinstance(given, list) else given
    for ids in tables.values():
        if not (isinstance(ids, list) and all(type(i) is int and 0 <= i < 2**21 for i in ids)):
            raise _wrong(where, "trainable_token_indices")
    return {name.rpartition(".")[2]: ids for name, ids in tables.items() if ids}


def _wrong(where: str, key: str) -> UserError:
    return UserError(f"In {where}, {key} is no value that peft writes. Use another copy.")
