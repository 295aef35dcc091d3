"""From a config to a recipe, before the plan has made its choices."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from gpt2_jax import sharding
from gpt2_jax.errors import UserError
from gpt2_jax.model.setup import Setup
from gpt2_jax.model.shape import Shape
from gpt2_jax.planning import kernels
from gpt2_jax.planning.targets import Target
from gpt2_jax.step import optimizers
from gpt2_jax.step.state import Recipe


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


def base_recipe(config: ConfigDict, shape: Shape, target: Target) -> Recipe:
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
        kernel=kernels.attention(config, shape, target)[0],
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
