"""Compiles a step, and draws batches for it."""

import functools

import jax
import jax.numpy as jnp

from gpt2_jax import sharding
from gpt2_jax.data.base import Examples
from gpt2_jax.step import layerwise, standard
from gpt2_jax.step.state import State, StepConfig, abstract_state, shardings
from gpt2_jax.tasks.batches import Batch
from gpt2_jax.tasks.objective import Example

# cuBLAS adds a product's bias for free, which XLA's own products do not. Merging products that
# share an operand would copy the others together.
_GPU_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}


def abstract_arguments(recipe: StepConfig) -> tuple[State, Batch, jax.ShapeDtypeStruct]:
    rate = jax.ShapeDtypeStruct((), jnp.float32, sharding=sharding.replicated(recipe.setup.mesh))
    return abstract_state(recipe), recipe.layout.abstract(recipe.passes), rate


def jitted_step(recipe: StepConfig) -> jax.stages.Wrapped:
    """(state, batch, learning rate) -> (state, loss). The state is donated."""
    step = layerwise.step if recipe.step_kind == "layerwise" else standard.step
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
