"""The least drastic settings that make a run fit."""

from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from gpt2_jax import config as config_lib
from gpt2_jax.model.shape import Shape
from gpt2_jax.planning import adapters, recipes
from gpt2_jax.planning.plans import Plan, make_plan
from gpt2_jax.planning.targets import Target
from gpt2_jax.planning.workload import Workload

MOST_CHECKS = 3
RANK = 8
WHEN_OUT_OF_MEMORY = (
    "End other programs that use the device, or lower the need, least drastic first: "
    "--config.train.micro_batch_size=1 --config.memory.remat=full, then "
    "--config.memory.step=layerwise, then --config.precision.weights=bfloat16. "
    "`gpt2-jax plan` checks any of them. What was saved is unharmed."
)


def _ladder(config: ConfigDict, shape: Shape) -> Iterator[dict[str, Any]]:
    """First what leaves the mathematics alone, then what changes it little, then the rest."""
    yield {"train.micro_batch_size": 0}
    yield (free := {"train.micro_batch_size": 0, "memory.remat": "auto", "memory.keep_every": 0})
    yield (free := free | {"mesh.data": 1, "mesh.fsdp": -1, "mesh.tensor": 1})
    yield free | {"train.sample_every": 0}
    yield (layerwise := free | {"memory.step": "layerwise", "optimizer.clip_norm": 0.0})
    narrow = {"precision.weights": "bfloat16"}
    yield layerwise | narrow
    adafactor: dict[str, Any] = {"optimizer.name": "adafactor", "optimizer.momentum": None}
    if config.optimizer.name != "adafactor":  # another optimizer's numbers do not carry over
        adafactor |= {f"optimizer.{key}": None for key in ("learning_rate", "beta2", "epsilon")}
    yield layerwise | adafactor
    yield (lean := layerwise | adafactor | narrow)
    yield (lean := lean | {"train.sample_every": 0})
    whole_batches = lean
    for halvings in range(1, config.train.batch_size.bit_length()):
        yield (lean := lean | {"train.batch_size": config.train.batch_size >> halvings})
    for halvings in range(1, 4):
        yield (lean := lean | {"data.seq_len": max(1, config.data.seq_len >> halvings)})
    if config.model.source and not config.lora.rank:
        lora = {"lora.rank": RANK, "optimizer.learning_rate": None}
        lora |= {"train.embeddings": False} if config.train.embeddings else {}
        yield whole_batches | lora
        yield lean | lora
    yield lean | {"train.top_layers": max(1, shape.n_layer // 4), "train.embeddings": False}


def advise(
    config: ConfigDict, shape: Shape, target: Target, workload: Workload | None = None
) -> tuple[list[str], Plan] | None:
    """Flags to add, and the plan that shows that they fit."""
    now, checks = config_lib.flatten(config), 0
    tried: list[dict[str, Any]] = [{}]
    for settings in _ladder(config, shape):
        changes = {key: value for key, value in settings.items() if now[key] != value}
        if changes in tried:
            continue
        tried.append(changes)
        other = config_lib.changed(config, changes)
        # Shorter rows would split the examples anew, so full ones stand in for them.
        load = None if "data.seq_len" in changes else workload
        model = adapters.shaped(shape, other) if "lora.rank" in changes else shape
        if not make_plan(other, model, target, 0, load).fits:
            continue
        if (plan := make_plan(other, model, target, 1, load)).fits:
            return [f"--config.{key}={_spelled(key, other)}" for key in changes], plan
        if (checks := checks + 1) == MOST_CHECKS:
            break
    return None


def _spelled(key: str, config: ConfigDict) -> Any:
    """A flag cannot unset a value, so it gives the default's number."""
    group, field = key.split(".")
    return recipes.optimizer_settings(config)[field] if group == "optimizer" else config[key]
