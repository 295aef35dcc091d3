"""The standard step: the whole gradient first, a pass at a time, and then the update."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gpt2_jax.model.config import is_stacked
from gpt2_jax.model.tensors import Weights
from gpt2_jax.sharding import like_weight
from gpt2_jax.step import forward_backward, update
from gpt2_jax.step.forward_backward import Progress
from gpt2_jax.step.microbatches import Passes
from gpt2_jax.step.state import State, StepConfig
from gpt2_jax.tasks.batches import Batch


def step(
    recipe: StepConfig, state: State, batch: Batch, rate: jax.Array
) -> tuple[State, jax.Array]:
    loss, grads = gradients(recipe, state, batch)
    factor = 1 / update.loss_scale(recipe, state)
    norm = jnp.sqrt(update.squared_norm(grads, factor))
    if recipe.optimizer.clip_norm:
        factor *= jnp.minimum(1, recipe.optimizer.clip_norm / norm)
    descent = update.Descent(rate, factor, jnp.isfinite(loss + norm))
    state = update.update_all(recipe, state, grads, descent)
    return update.finished(recipe, state, loss, descent.finite)


def gradients(recipe: StepConfig, state: State, batch: Batch) -> tuple[jax.Array, Weights]:
    """The loss and the trained weights' gradients, both times the loss scale."""
    passes, progress = (
        Passes.of(recipe, state, batch),
        forward_backward.begun(recipe, state, recipe.trained),
    )
    if passes.most == 1:  # a block's gradient is written once, so it may be as narrow as its weight
        for name in filter(is_stacked, progress.sums):
            room = forward_backward.room(
                recipe.setup, progress.sums[name].shape, recipe.tensors[name].dtype
            )
            progress.sums[name] = like_weight(room, recipe.setup.mesh, name)

    def add(progress: Progress, offset: jax.Array, grads: Weights) -> Progress:
        sums = dict(progress.sums)
        for name, grad in grads.items():
            if passes.most > 1:
                grad += jax.lax.dynamic_index_in_dim(sums[name], offset, keepdims=False)
            grad = grad.astype(sums[name].dtype)
            sums[name] = jax.lax.dynamic_update_index_in_dim(sums[name], grad, offset, 0)
        return progress._replace(sums=sums)

    def one_pass(index: ArrayLike, progress: Progress) -> Progress:
        return forward_backward.walk(recipe, progress, passes.only(index), add)

    progress = passes.loop(one_pass, progress)
    return progress.loss, forward_backward.unpadded(recipe, progress.sums)
