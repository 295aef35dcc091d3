"""What the two steps share: token weights, dropout keys, and applying a gradient."""

import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gpt2_jax.data.dataset import Batch
from gpt2_jax.model import noise
from gpt2_jax.model.gpt2 import Weights, one_layer
from gpt2_jax.step.state import Recipe, State

STEADY_STEPS = 1000  # without an overflow, after which the loss scale doubles
LARGEST_LOSS_SCALE = 2.0**24
_DROPOUT, _ROUNDING = 0, 1


class Order(NamedTuple):
    """How to apply a gradient."""

    rate: jax.Array
    ok: jax.Array  # false leaves everything as it is


def loss_scale(recipe: Recipe, state: State) -> Any:
    return state.loss_scale if recipe.setup.compute == "float16" else 1.0


def prepared(recipe: Recipe, state: State, batch: Batch) -> tuple[Batch, jax.Array | None]:
    """batch: [passes, rows, length]. Adds the rows' dropout keys, [passes, rows].

    Each token's weight becomes its share of the whole update, so the passes' losses just add up.
    """
    share = loss_scale(recipe, state) / jnp.maximum(batch.weights.sum(), 1)
    rows = noise.indices(batch.inputs.shape[:2])
    keys = noise.fold(recipe.seed, _DROPOUT, state.step, rows) if recipe.setup.dropout else None
    return batch._replace(weights=batch.weights * share), keys


def squared_norm(grads: Weights) -> jax.Array:
    """Finite only if every gradient is, and every square that an optimizer will take."""
    return jnp.asarray(sum(jnp.square(g.astype(jnp.float32)).sum() for g in grads.values()))


def _updated(
    recipe: Recipe, part: State, grads: Weights, order: Order, layer: Any
) -> tuple[dict, dict]:
    weights, slots = {}, {}
    for name, grad in grads.items():
        old = part.weights[name], part.optimizer[name]
        weight, new_slots = recipe.optimizer.apply(
            old[0].astype(jnp.float32), grad.astype(jnp.float32), old[1], order.rate
        )
        weight, slots[name] = jax.tree.map(
            lambda new, old: jnp.where(order.ok, new, old), (weight, new_slots), old
        )
        if old[0].dtype == jnp.bfloat16:  # exact for a weight that was left as it is
            key = noise.fold(recipe.seed, _ROUNDING, part.step, layer, zlib.crc32(name.encode()))
            weight = noise.round_stochastically(weight, key)
        weights[name] = weight
    return weights, slots


def update_tensors(recipe: Recipe, state: State, grads: Weights, order: Order) -> State:
    """Applies gradients of tensors outside the blocks."""
    weights, slots = _updated(recipe, state, grads, order, 0)
    return state._replace(weights=state.weights | weights, optimizer=state.optimizer | slots)


def update_block(recipe: Recipe, state: State, layer: Any, grads: Weights, order: Order) -> State:
    """Applies one block's gradients and writes it back into the stacks."""
    slot = layer - recipe.frozen_layers
    part = state._replace(
        weights=one_layer(state.weights, layer), optimizer=one_layer(state.optimizer, slot)
    )
    weights, slots = _updated(recipe, part, grads, order, layer)
    return state._replace(
        weights=_written(state.weights, weights, layer),
        optimizer=_written(state.optimizer, slots, slot),
    )


def _written(stacks: dict, layer: dict, index: Any) -> dict:
    def write(stack: jax.Array, x: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(stack, x, index, 0)

    return stacks | {name: jax.tree.map(write, stacks[name], x) for name, x in layer.items()}


def finished(recipe: Recipe, state: State, scaled_loss: Any, ok: Any) -> tuple[State, jax.Array]:
    """The next state, and the loss, which is NaN if anything was skipped."""
    loss = jnp.where(ok, scaled_loss / loss_scale(recipe, state), jnp.nan)
    if recipe.setup.compute == "float16":
        steady = jnp.where(ok, state.steady_steps + 1, 0)
        factor = jnp.where(ok, jnp.where(steady == STEADY_STEPS, 2, 1), 0.5)
        scale = jnp.clip(state.loss_scale * factor, 1, LARGEST_LOSS_SCALE)
        state = state._replace(loss_scale=scale, steady_steps=steady % STEADY_STEPS)
    return state._replace(step=state.step + 1), loss
