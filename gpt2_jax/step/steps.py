"""Compiles a step, and draws batches for it."""

import functools

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from gpt2_jax import sharding
from gpt2_jax.data.base import Examples
from gpt2_jax.model.config import EMBEDDINGS, is_matrix, is_stacked
from gpt2_jax.model.tensors import Weights
from gpt2_jax.sharding import like_weight
from gpt2_jax.step import forward_backward, update
from gpt2_jax.step.forward_backward import Progress
from gpt2_jax.step.microbatches import Passes
from gpt2_jax.step.state import State, StepConfig, abstract_state, shardings
from gpt2_jax.tasks.batches import Batch
from gpt2_jax.tasks.objective import Example

# cuBLAS adds a product's bias for free, which XLA's own products do not. Merging products that
# share an operand would copy the others together.
_GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
_WAITING = "h/waiting"  # among the sums, as one more of the blocks' tensors


def abstract_arguments(recipe: StepConfig) -> tuple[State, Batch, jax.ShapeDtypeStruct]:
    rate = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding.replicated(recipe.setup.mesh))
    return abstract_state(recipe), recipe.layout.abstract(recipe.passes), rate


def jitted_step(recipe: StepConfig) -> jax.stages.Wrapped:
    """(state, batch, learning rate) -> (state, loss). The state is donated."""
    step = layerwise_step if recipe.step_kind == "layerwise" else standard_step
    results = shardings(abstract_state(recipe)), sharding.replicated(recipe.setup.mesh)
    on_gpu = recipe.setup.mesh.devices.flat[0].platform == "gpu"
    return jax.jit(
        functools.partial(step, recipe),
        donate_argnums=0,
        out_shardings=results,
        compiler_options=_GPU_OPTIONS if on_gpu else None,
    )


def device_batch(recipe: StepConfig, split: Examples, step: int) -> Batch:
    """The batch of update `step`. Without packing, a host reads only its own rows."""
    drawn, layout = split.drawn(step, recipe.batch_size, recipe.seed), recipe.layout

    @functools.cache
    def read(example: int) -> Example:
        return recipe.objective.encode(split, drawn[example], training=True)

    return layout.on_devices(read, layout.places(read, len(drawn)), recipe.passes)


def standard_step(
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


def layerwise_step(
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
