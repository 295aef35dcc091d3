"""From a config to the recipes that it allows, fastest first."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from gpt2_jax import sharding
from gpt2_jax.errors import UserError
from gpt2_jax.model.setup import Setup
from gpt2_jax.model.shape import Shape
from gpt2_jax.training import optimizers
from gpt2_jax.training.state import Recipe
from gpt2_jax.training.targets import Target

CHOSEN = ("train.micro_batch_size", "memory.remat", "memory.keep_every", "precision.compute")

# Rough costs, in forward passes of one token. They only rank recipes.
_RECOMPUTED = {"none": 0.0, "matmuls": 0.15, "full": 1.0}
_ON_TPU = {"none": 2.5, "matmuls": 1.2, "full": 1.0}  # by its compiler, storing costs more
_PASS_COST = {"cpu": 150, "gpu": 1000, "tpu": 1000}  # moving the weights and their gradient


def optimizer_settings(config: ConfigDict) -> dict[str, Any]:
    """`config.optimizer`, with the optimizer's own defaults for what is unset."""
    defaults = dict(optimizers.DEFAULTS[config.optimizer.name])
    if not config.model.source:
        defaults["learning_rate"] = optimizers.SCRATCH_RATES[config.optimizer.name]
    return {key: defaults[key] if v is None else v for key, v in config.optimizer.items()}


def trains_embeddings(config: ConfigDict) -> bool:
    train = config.train
    return not train.top_layers if train.embeddings is None else train.embeddings


def built(kind: Any, settings: dict[str, Any]) -> Any:
    return kind(**{field.name: settings[field.name] for field in dataclasses.fields(kind)})


def attention(config: ConfigDict, shape: Shape, target: Target) -> tuple[str, str]:
    if config.model.attention == "xla":
        return "xla", "model.attention asks for it"
    compute = target.hardware.compute_type(config.precision.compute)
    return target.hardware.kernel(shape, config.data.seq_len, compute, config.model.dropout)


def _base(config: ConfigDict, shape: Shape, target: Target) -> Recipe:
    train = config.train
    if config.data.seq_len > shape.n_ctx:
        raise UserError(
            f"data.seq_len={config.data.seq_len} is longer than the model's context. "
            f"Set it to {shape.n_ctx} or less."
        )
    if train.top_layers > shape.n_layer:
        raise UserError(
            f"train.top_layers={train.top_layers}, but the model has {shape.n_layer} blocks. "
            "Set it to that or less; 0 trains them all."
        )
    setup = Setup(
        shape,
        sharding.make_mesh([config.mesh[axis] for axis in sharding.AXES], target.devices),
        compute=target.hardware.compute_type(config.precision.compute),
        platform=target.hardware.platform,
        kernel=attention(config, shape, target)[0],
        dropout=config.model.dropout,
    )
    return Recipe(
        setup,
        built(optimizers.Optimizer, optimizer_settings(config)),
        seq_len=config.data.seq_len,
        batch_size=train.batch_size,
        step_kind=config.memory.step,
        weights=config.precision.weights,
        frozen_layers=shape.n_layer - (train.top_layers or shape.n_layer),
        embeddings=trains_embeddings(config),
        seed=train.seed,
    )


def candidates(config: ConfigDict, shape: Shape, target: Target) -> list[Recipe]:
    base, memory = _base(config, shape, target), config.memory
    rows = -(-base.batch_size // sharding.row_shards(base.setup.mesh))
    # For each number of passes, the smallest micro-batch: a larger one would only add padding.
    micros = {-(-rows // passes) for passes in range(1, rows + 1)}
    if config.train.micro_batch_size:
        micros = {min(config.train.micro_batch_size, rows)}
    if memory.step == "layerwise":  # always recomputes a block
        spans = range(1, round(shape.n_layer**0.5) + 1)  # longer ones take more room again
        ways = [
            ("full", k)
            for k in ([min(memory.keep_every, shape.n_layer)] if memory.keep_every else spans)
        ]
    else:
        ways = [(remat, 1) for remat in (_RECOMPUTED if memory.remat == "auto" else [memory.remat])]
    recipes = [
        dataclasses.replace(
            base,
            setup=dataclasses.replace(base.setup, remat=remat),
            micro_batch_size=micro,
            keep_every=keep_every,
        )
        for micro in sorted(micros)
        for remat, keep_every in ways
    ]
    return sorted(recipes, key=_cost)


def _cost(recipe: Recipe) -> float:
    again = (_ON_TPU if recipe.setup.platform == "tpu" else _RECOMPUTED)[recipe.setup.remat]
    forwards = 3 + again + 1 - 1 / recipe.keep_every
    tokens = recipe.micro_batch_size * recipe.seq_len
    return recipe.passes * (tokens * forwards + _PASS_COST[recipe.setup.platform])


def choices(recipe: Recipe) -> dict[str, Any]:
    """What a recipe makes of the config's automatic values."""
    values = recipe.micro_batch_size, recipe.setup.remat, recipe.keep_every, recipe.setup.compute
    return dict(zip(CHOSEN, values, strict=True))
