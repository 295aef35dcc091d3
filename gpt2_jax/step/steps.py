"""Compiles a step, and lays batches out for it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax import sharding
from gpt2_jax.data.dataset import Batch, Split
from gpt2_jax.step import layerwise, standard
from gpt2_jax.step.state import Recipe, abstract_state, shardings


def abstract_batch(recipe: Recipe) -> Batch:
    dims = (recipe.passes, recipe.pass_rows, recipe.seq_len)
    where = sharding.by_rows(recipe.setup.mesh, axis=1)
    dtypes = (jnp.int32, jnp.int32, jnp.float32)
    return Batch(*(jax.ShapeDtypeStruct(dims, dtype, sharding=where) for dtype in dtypes))


def abstract_arguments(recipe: Recipe) -> tuple:
    rate = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding.replicated(recipe.setup.mesh))
    return abstract_state(recipe), abstract_batch(recipe), rate


def jitted_step(recipe: Recipe) -> Any:
    """(state, batch, learning rate) -> (state, loss). The state is donated."""
    step = layerwise.step if recipe.step_kind == "layerwise" else standard.step
    results = shardings(abstract_state(recipe)), sharding.replicated(recipe.setup.mesh)
    return jax.jit(functools.partial(step, recipe), donate_argnums=0, out_shardings=results)


def device_batch(recipe: Recipe, split: Split, step: int) -> Batch:
    """The batch of update `step` as [passes, rows, length]. A host reads only its own rows."""
    abstract = abstract_batch(recipe).inputs
    numbers = np.arange(recipe.passes * recipe.pass_rows).reshape(recipe.passes, -1)

    @functools.cache
    def rows(start: int | None, stop: int | None) -> Batch:
        wanted = numbers[:, start:stop].ravel().tolist()
        return split.batch(step, recipe.batch_size, recipe.seed, wanted)

    def field(position: int) -> jax.Array:
        def part(index: Any) -> np.ndarray:
            flat = rows(index[1].start, index[1].stop)[position]
            return flat.reshape(recipe.passes, -1, recipe.seq_len)

        return jax.make_array_from_callback(abstract.shape, abstract.sharding, part)

    return Batch(*map(field, range(len(Batch._fields))))
