"""The standard step: the whole gradient first, then the update."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gpt2_jax.data.dataset import Batch
from gpt2_jax.model import gpt2
from gpt2_jax.model.gpt2 import Weights
from gpt2_jax.model.loss import summed_loss
from gpt2_jax.model.shape import is_stacked
from gpt2_jax.sharding import like_weight
from gpt2_jax.step import update
from gpt2_jax.step.state import Recipe, State


def step(recipe: Recipe, state: State, batch: Batch, rate: jax.Array) -> tuple[State, jax.Array]:
    batch, keys = update.prepared(recipe, state, batch)
    loss, grads = gradients(recipe, state.weights, batch, keys)
    factor = 1 / update.loss_scale(recipe, state)
    norm = jnp.sqrt(update.squared_norm(grads)) * factor
    order = update.Order(rate, jnp.isfinite(loss + norm))
    if recipe.optimizer.clip_norm:
        factor *= jnp.minimum(1, recipe.optimizer.clip_norm / norm)

    def scaled(grads: Weights) -> Weights:
        return {name: grad.astype(jnp.float32) * factor for name, grad in grads.items()}

    def update_layer(layer: jax.Array, state: State) -> State:
        block = gpt2.one_layer(grads, layer - recipe.frozen_layers)
        return update.update_block(recipe, state, layer, scaled(block), order)

    state = jax.lax.fori_loop(recipe.frozen_layers, recipe.setup.shape.n_layer, update_layer, state)
    rest = {name: grad for name, grad in grads.items() if not is_stacked(name)}
    state = update.update_tensors(recipe, state, scaled(rest), order)
    return update.finished(recipe, state, loss, order.ok)


def gradients(
    recipe: Recipe, weights: Weights, batch: Batch, keys: jax.Array | None
) -> tuple[jax.Array, Weights]:
    """The loss and the trained weights' gradients, summed over the passes."""
    trained = {
        name: weight[recipe.frozen_layers :] if is_stacked(name) else weight
        for name, weight in weights.items()
        if recipe.trains(name)
    }

    def one_pass(part: tuple) -> tuple[jax.Array, Weights]:
        loss, grads = jax.value_and_grad(functools.partial(_loss, recipe, weights))(trained, *part)
        return loss, {name: like_weight(g, recipe.setup.mesh, name) for name, g in grads.items()}

    if recipe.passes == 1:  # needs no accumulator
        return one_pass(jax.tree.map(lambda x: x[0], (batch, keys)))

    # MultiSteps only sums here, and we read its sum before it would emit. An optimizer inside
    # it would compute a whole update on every pass and throw all but the last away.
    summing = optax.MultiSteps(optax.identity(), recipe.passes + 1, use_grad_mean=False)

    def add(sums: Any, part: tuple) -> tuple[Any, jax.Array]:
        loss, grads = one_pass(part)
        return summing.update(optax.tree.cast(grads, jnp.float32), sums)[1], loss

    empty = summing.init(optax.tree.cast(trained, jnp.float32))
    sums, losses = jax.lax.scan(add, empty, (batch, keys))
    return losses.sum(), sums.acc_grads


def _loss(
    recipe: Recipe, frozen: Weights, trained: Weights, batch: Batch, keys: jax.Array | None
) -> jax.Array:
    setup, weights = recipe.setup, frozen | trained

    @functools.partial(jax.checkpoint, policy=gpt2.REMAT_POLICIES["full"], prevent_cse=False)
    def frozen_block(x: jax.Array, layer: jax.Array) -> tuple[jax.Array, None]:
        block = gpt2.one_layer(frozen, layer)
        return gpt2.block(setup, block, x, gpt2.layer_keys(keys, layer))[0], None

    x = gpt2.embed(setup, weights, batch.inputs, keys)
    if recipe.frozen_layers:
        x, _ = jax.lax.scan(frozen_block, x, jnp.arange(recipe.frozen_layers))
    x = gpt2.blocks(setup, weights, x, keys, first=recipe.frozen_layers)
    hidden = gpt2.final_norm(setup, weights, x)
    return summed_loss(setup, weights["wte"], hidden, batch.targets, batch.weights)
