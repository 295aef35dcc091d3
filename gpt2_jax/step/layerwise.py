"""The layerwise step: a block's matrices are updated as soon as their gradients exist.

A gradient that is not finite skips its block and all that lie below it.
"""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from gpt2_jax.model.config import EMBEDDINGS, is_matrix, is_stacked
from gpt2_jax.model.tensors import Weights
from gpt2_jax.step import forward_backward, update
from gpt2_jax.step.forward_backward import Progress
from gpt2_jax.step.microbatches import Passes
from gpt2_jax.step.state import State, StepConfig
from gpt2_jax.tasks.batches import Batch

_WAITING = "h/waiting"  # among the sums, as one more of the blocks' tensors


def step(
    recipe: StepConfig, state: State, batch: Batch, rate: jax.Array
) -> tuple[State, jax.Array]:
    factor = 1 / update.loss_scale(recipe, state)
    matrices = [name for name in recipe.trained if is_stacked(name) and is_matrix(name)]
    # Biases, norms and adapters are small. They wait, and all layers' are updated together.
    small = [name for name in recipe.trained if is_stacked(name) and name not in matrices]
    embeddings = [name for name in recipe.trained if name in EMBEDDINGS]
    top = [name for name in recipe.trained if not (is_stacked(name) or name in EMBEDDINGS)]

    one_layer = {n: jnp.zeros(recipe.tensors[n].dims[1:]) for n in small}
    row, unravel = ravel_pytree(one_layer)  # as one row a layer, which takes one launch to store

    def is_finite(grads: Weights) -> jax.Array:
        return jnp.isfinite(update.squared_norm(grads, factor))

    def top_is_finite(progress: Progress) -> jax.Array:
        return jnp.isfinite(progress.loss) & is_finite({name: progress.sums[name] for name in top})

    def apply(progress: Progress, offset: jax.Array, grads: Weights) -> Progress:
        finite = progress.finite.all() & top_is_finite(progress) & is_finite(grads)
        own, descent = {n: grads[n][None] for n in matrices}, update.Descent(rate, factor, finite)
        waiting, _ = ravel_pytree({name: grads[name] for name in small})
        return progress._replace(
            state=update.update_rows(recipe, progress.state, own, descent, offset),
            sums=progress.sums | {_WAITING: progress.sums[_WAITING].at[offset].set(waiting)},
            finite=progress.finite.at[offset].set(finite),
        )

    progress = forward_backward.begun(recipe, state, embeddings + top)
    progress.sums[_WAITING] = jnp.zeros((len(progress.finite), len(row)))
    progress = forward_backward.walk(recipe, progress, Passes.of(recipe, state, batch), apply)
    state, sums = progress.state, jax.vmap(unravel)(progress.sums.pop(_WAITING))
    sums |= forward_backward.unpadded(recipe, progress.sums)
    whole = progress.finite.all() & is_finite({name: sums[name] for name in embeddings})
    for names, finite in [
        (top, top_is_finite(progress)),
        (small, progress.finite),
        (embeddings, whole),
    ]:
        descent = update.Descent(rate, factor, finite)
        state = update.update_rows(recipe, state, {name: sums[name] for name in names}, descent)
    return update.finished(recipe, state, progress.loss, whole)
