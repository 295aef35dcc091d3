"""The layerwise step: each block is updated as soon as its gradient exists.

Activations are [passes, rows, length, width]: all passes go through a block before the next.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gpt2_jax.data.dataset import Batch
from gpt2_jax.model import gpt2, noise
from gpt2_jax.model.gpt2 import Weights
from gpt2_jax.model.loss import loss_and_gradients
from gpt2_jax.sharding import ROWS, constrain, like_weight
from gpt2_jax.step import update
from gpt2_jax.step.state import Recipe, State

Keys = jax.Array | None  # [passes, rows]


def step(recipe: Recipe, state: State, batch: Batch, rate: jax.Array) -> tuple[State, jax.Array]:
    batch, keys = update.prepared(recipe, state, batch)
    factor = 1 / update.loss_scale(recipe, state)

    def unscaled(grads: Weights, ok: jax.Array) -> tuple[Weights, jax.Array]:
        grads = {name: grad * factor for name, grad in grads.items()}
        return grads, ok & jnp.isfinite(update.squared_norm(grads))

    def back_through(layer: jax.Array, x: jax.Array, carry: tuple) -> tuple:
        state, x_grad, ok = carry
        grads, x_grad = _block_gradients(recipe, state.weights, layer, x, x_grad, keys)
        grads, ok = unscaled(grads, ok)
        return update.update_block(recipe, state, layer, grads, update.Order(rate, ok)), x_grad, ok

    def back_through_frozen(layer: jax.Array, x: jax.Array, carry: tuple) -> tuple:
        state, x_grad, ok = carry
        return state, _block_gradients(recipe, state.weights, layer, x, x_grad, keys)[1], ok

    x = jax.lax.map(
        lambda part: gpt2.embed(recipe.setup, state.weights, *part), (batch.inputs, keys)
    )
    frozen = range(recipe.frozen_layers)
    trained = range(recipe.frozen_layers, recipe.setup.shape.n_layer)
    if frozen:
        x, kept_frozen = _forward(recipe, state.weights, frozen, x, keys)
    x, kept = _forward(recipe, state.weights, trained, x, keys)

    loss, x_grad, norm_grads, wte_grad = _head(recipe, state.weights, x, batch)
    norm_grads, ok = unscaled(norm_grads, jnp.isfinite(loss))
    state = update.update_tensors(recipe, state, norm_grads, update.Order(rate, ok))
    carry = _backward(recipe, trained, kept, keys, back_through, (state, x_grad, ok))
    if frozen and recipe.embeddings:
        carry = _backward(recipe, frozen, kept_frozen, keys, back_through_frozen, carry)
    state, x_grad, ok = carry
    if recipe.embeddings:
        grads, ok = unscaled(_embedding_gradients(recipe, batch, keys, x_grad, wte_grad), ok)
        state = update.update_tensors(recipe, state, grads, update.Order(rate, ok))
    return update.finished(recipe, state, loss, ok)


def _over_passes(
    function: Callable, sums: Any, x: jax.Array, *others: Any
) -> tuple[Any, jax.Array]:
    """Threads `sums` through `function(sums, x[i], *others[i])`, which also replaces x[i]."""

    def one(index: Any, carry: tuple) -> tuple:
        sums, x = carry
        sums, y = function(sums, *jax.tree.map(lambda a: a[index], (x, *others)))
        return sums, x.at[index].set(y)

    return one(0, (sums, x)) if len(x) == 1 else jax.lax.fori_loop(0, len(x), one, (sums, x))


def _through(recipe: Recipe, weights: Weights, layer: Any, x: jax.Array, keys: Keys) -> jax.Array:
    block = gpt2.one_layer(weights, layer)

    def one(_: None, x: jax.Array, keys: Keys) -> tuple[None, jax.Array]:
        return None, gpt2.block(recipe.setup, block, x, keys)[0]

    return _over_passes(one, None, x, gpt2.layer_keys(keys, layer))[1]


def _room(recipe: Recipe, count: int, x: jax.Array) -> jax.Array:
    return constrain(jnp.zeros((count, *x.shape), x.dtype), recipe.setup.mesh, None, None, ROWS)


def _forward(
    recipe: Recipe, weights: Weights, layers: range, x: jax.Array, keys: Keys
) -> tuple[jax.Array, jax.Array]:
    """The output of `layers`, and the input of every `keep_every`-th of them."""
    starts = layers[:: recipe.keep_every]

    def span(x: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        if recipe.keep_every == 1:
            return _through(recipe, weights, start, x, keys), x
        stop = jnp.minimum(start + recipe.keep_every, layers.stop)
        return jax.lax.fori_loop(
            start, stop, lambda layer, x: _through(recipe, weights, layer, x, keys), x
        ), x

    return jax.lax.scan(span, x, jnp.array(starts))


def _backward(
    recipe: Recipe, layers: range, kept: jax.Array, keys: Keys, visit: Callable, carry: tuple
) -> tuple:
    """Calls `visit(layer, its input, carry)` from the last layer down. `carry[0]` is the state."""

    def span(carry: tuple, item: tuple) -> tuple[tuple, None]:
        start, x = item
        if recipe.keep_every == 1:
            return visit(start, x, carry), None
        count = jnp.minimum(recipe.keep_every, layers.stop - start)

        # No block of this span has been updated yet, so its inputs come out as before.
        def refill(i: jax.Array, inputs: jax.Array) -> jax.Array:
            x = _through(recipe, carry[0].weights, start + i - 1, inputs[i - 1], keys)
            return inputs.at[i].set(x)

        def down(done: jax.Array, carry: tuple) -> tuple:
            return visit(start + count - 1 - done, inputs[count - 1 - done], carry)

        inputs = jax.lax.fori_loop(
            1, count, refill, _room(recipe, recipe.keep_every, x).at[0].set(x)
        )
        return jax.lax.fori_loop(0, count, down, carry), None

    starts = jnp.array(layers[:: recipe.keep_every])
    return jax.lax.scan(span, carry, (starts, kept), reverse=True)[0]


def _block_gradients(
    recipe: Recipe, weights: Weights, layer: Any, x: jax.Array, x_grad: jax.Array, keys: Keys
) -> tuple[Weights, jax.Array]:
    block, mesh = gpt2.one_layer(weights, layer), recipe.setup.mesh

    def one(sums: Weights, y_grad: jax.Array, x: jax.Array, keys: Keys) -> tuple:
        # Widened so that the gradient is float32; the products narrow the weights again.
        wide = {name: weight.astype(jnp.float32) for name, weight in block.items()}
        _, pull = jax.vjp(lambda wide, x: gpt2.block(recipe.setup, wide, x, keys)[0], wide, x)
        grads, x_grad = pull(y_grad)
        return {name: like_weight(sums[name] + grads[name], mesh, name) for name in sums}, x_grad

    return _over_passes(one, _zeros(block), x_grad, x, gpt2.layer_keys(keys, layer))


def _zeros(weights: Weights) -> Weights:
    return {name: jnp.zeros(weight.shape, jnp.float32) for name, weight in weights.items()}


def _head(recipe: Recipe, weights: Weights, x: jax.Array, batch: Batch) -> tuple:
    """The loss, and its gradients for `x`, the last norm and the output side of `wte`."""
    norm = {name: weights[name] for name in ("ln_f/g", "ln_f/b")}

    def one(sums: tuple, x: jax.Array, part: Batch) -> tuple:
        total, norm_sums, wte_grad = sums
        hidden, pull = jax.vjp(functools.partial(gpt2.final_norm, recipe.setup), norm, x)
        loss, hidden_grad, wte_grad = loss_and_gradients(
            recipe.setup, weights["wte"], hidden, part.targets, part.weights, wte_grad
        )
        norm_grads, x_grad = pull(hidden_grad)
        return (total + loss, jax.tree.map(jnp.add, norm_sums, norm_grads), wte_grad), x_grad

    wte_grad = jnp.zeros(weights["wte"].shape, jnp.float32) if recipe.embeddings else None
    sums, x_grad = _over_passes(one, (jnp.float32(0), _zeros(norm), wte_grad), x, batch)
    return sums[0], x_grad, *sums[1:]


def _embedding_gradients(
    recipe: Recipe, batch: Batch, keys: Keys, x_grad: jax.Array, wte_grad: jax.Array
) -> Weights:
    setup = recipe.setup

    def add(grads: Weights, part: tuple) -> tuple[Weights, None]:
        ids, keys, x_grad = part
        x_grad = noise.dropout(x_grad.astype(jnp.float32), keys, 0, setup.dropout)
        wte = like_weight(grads["wte"].at[ids].add(x_grad), setup.mesh, "wte")
        return {"wte": wte, "wpe": grads["wpe"].at[: ids.shape[1]].add(x_grad.sum(0))}, None

    wpe_grad = jnp.zeros((setup.shape.n_ctx, setup.shape.n_embd), jnp.float32)
    return jax.lax.scan(add, {"wte": wte_grad, "wpe": wpe_grad}, (batch.inputs, keys, x_grad))[0]
