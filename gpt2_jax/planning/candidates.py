"""From a config to the recipes that it allows, fastest first."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from gpt2_jax import sharding
from gpt2_jax.model.shape import Shape
from gpt2_jax.planning.recipes import base_recipe
from gpt2_jax.planning.targets import Target
from gpt2_jax.step.state import Recipe

CHOSEN = ("train.micro_batch_size", "memory.remat", "memory.keep_every", "precision.compute")

# Rough costs, in forward passes of one token. They only rank recipes.
_RECOMPUTED = {"none": 0.0, "matmuls": 0.15, "full": 1.0}
_ON_TPU = {"none": 2.5, "matmuls": 1.2, "full": 1.0}  # by its compiler, storing costs more
_PASS_COST = {"cpu": 150, "gpu": 1000, "tpu": 1000}  # moving the weights and their gradient


def candidates(config: ConfigDict, shape: Shape, target: Target) -> list[Recipe]:
    base, memory = base_recipe(config, shape, target), config.memory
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
