"""The training state that both steps take and return, and the recipe that shapes it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gpt2_jax import sharding
from gpt2_jax.model.gpt2 import Weights
from gpt2_jax.model.setup import Setup
from gpt2_jax.model.shape import is_stacked
from gpt2_jax.step.optimizers import Optimizer, Slots
from gpt2_jax.weights.placement import abstract_weights

FIRST_LOSS_SCALE = 2.0**15


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that a step is compiled for."""

    setup: Setup
    optimizer: Optimizer
    seq_len: int
    batch_size: int
    micro_batch_size: int = 1
    step_kind: str = "standard"
    weights: str = "float32"
    keep_every: int = 1
    frozen_layers: int = 0
    embeddings: bool = True  # whether they are trained
    seed: int = 0

    @property
    def pass_rows(self) -> int:
        return self.micro_batch_size * sharding.row_shards(self.setup.mesh)

    @property
    def passes(self) -> int:
        return -(-self.batch_size // self.pass_rows)

    def trains(self, name: str) -> bool:
        return self.embeddings or name not in ("wte", "wpe")


class State(NamedTuple):
    step: jax.Array  # finished updates, skipped ones included
    weights: Weights
    optimizer: dict[str, Slots]  # the blocks' are stacked over the trained layers only
    loss_scale: jax.Array  # used with float16 alone
    steady_steps: jax.Array  # since the loss scale last changed


def abstract_state(recipe: Recipe) -> State:
    """The state's shapes, dtypes and shardings."""
    mesh, shape = recipe.setup.mesh, recipe.setup.shape
    weights = abstract_weights(shape, mesh, recipe.weights)

    def slots(name: str) -> Any:
        layers = (shape.n_layer - recipe.frozen_layers,) if is_stacked(name) else ()
        dims = weights[name].shape[len(layers) :]
        empty = jax.eval_shape(functools.partial(recipe.optimizer.empty_slots, dims))
        return jax.tree.map(lambda x: placed(name, layers + x.shape, x.dtype), empty)

    def placed(name: str, dims: tuple[int, ...], dtype: Any) -> Any:
        return jax.ShapeDtypeStruct(dims, dtype, sharding=sharding.for_tensor(mesh, name, dims))

    return State(
        step=placed("", (), jnp.int32),
        weights=weights,
        optimizer={name: slots(name) for name in weights if recipe.trains(name)},
        loss_scale=placed("", (), jnp.float32),
        steady_steps=placed("", (), jnp.int32),
    )


def shardings(abstract: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, abstract)


def first_state(recipe: Recipe, weights: Weights) -> State:
    rest = abstract_state(recipe)._replace(weights={})

    def fill() -> State:
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), rest)
        return zeros._replace(loss_scale=jnp.float32(FIRST_LOSS_SCALE))

    return jax.jit(fill, out_shardings=shardings(rest))()._replace(weights=weights)
