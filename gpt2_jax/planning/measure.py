"""Memory on one device as the compiler gives it, for each program that a run executes."""

import dataclasses
import functools
import re
from typing import Any

import jax
import jax.numpy as jnp

from gpt2_jax import runtime, sharding
from gpt2_jax.data.dataset import Batch
from gpt2_jax.inference import decoding, generation, scoring
from gpt2_jax.model.setup import Setup
from gpt2_jax.planning import estimate
from gpt2_jax.step import steps
from gpt2_jax.step.state import Recipe, abstract_state, shardings


def inference_setup(recipe: Recipe, any_length: bool = False) -> Setup:
    kernel = "xla" if any_length else recipe.setup.kernel
    return dataclasses.replace(recipe.setup, dropout=0.0, remat="full", kernel=kernel)


def _compiled(setup: Setup, jitted: Any, arguments: tuple, **options: Any) -> Any:
    if setup.platform == "tpu" != jax.default_backend() and setup.kernel == "splash":
        # Without a chip, JAX would write a Pallas kernel in a version newer than libtpu reads.
        exported = jax.export.export(jitted, platforms=["tpu"])(*arguments)
        jitted = jax.jit(exported.call, **options)
    return jitted.lower(*arguments).compile()


def compiled_step(recipe: Recipe) -> Any:
    arguments = steps.abstract_arguments(recipe)
    results = shardings((arguments[0], arguments[2]))
    step = steps.jitted_step(recipe)
    return _compiled(recipe.setup, step, arguments, donate_argnums=0, out_shardings=results)


def _beyond(setup: Setup, compiled: Any, resident: Any) -> int:
    """A program's peak, less those of its arguments that are always there."""
    memory = compiled.memory_analysis()
    peak = memory.peak_memory_in_bytes
    if setup.platform != "tpu":  # elsewhere that figure may leave out the temporaries
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes + results
    return max(0, peak - estimate.device_bytes(resident))


def step(recipe: Recipe, limit: int) -> tuple[int, Any]:
    """What an update needs beside the state, and the program, unless the compiler refuses it."""
    state = abstract_state(recipe)
    try:
        compiled = compiled_step(recipe)
    except jax.errors.JaxRuntimeError as error:
        if not runtime.is_out_of_memory(error):
            raise
        used = re.search(r"(?:Used |temporaries \()([\d.]+)G", str(error))
        held = estimate.device_bytes(state)  # the TPU compiler's figure counts it
        peak = int(float(used[1]) * runtime.GIB) if used else held + estimate.step(recipe)
        return max(peak, limit + 1) - held, None
    return _beyond(recipe.setup, compiled, state), compiled


def validation(recipe: Recipe) -> int:
    setup, weights = inference_setup(recipe), abstract_state(recipe).weights
    where, dims = sharding.by_rows(setup.mesh), (recipe.pass_rows, recipe.seq_len)
    batch = Batch(
        *(jax.ShapeDtypeStruct(dims, x.dtype, sharding=where) for x in steps.abstract_batch(recipe))
    )
    score = jax.jit(functools.partial(scoring.row_scores, setup))
    return _beyond(setup, _compiled(setup, score, (weights, batch)), weights)


def sampling(recipe: Recipe, length: int, room: int) -> int:
    setup = inference_setup(recipe, any_length=True)
    return decoding_bytes(setup, abstract_state(recipe).weights, 1, length, room)


def decoding_bytes(setup: Setup, weights: Any, samples: int, length: int, room: int) -> int:
    rows = generation.padded_rows(setup, samples)

    def array(dtype: Any, *dims: int) -> Any:
        return jax.ShapeDtypeStruct(dims, dtype, sharding=sharding.replicated(setup.mesh))

    ids = jax.ShapeDtypeStruct((rows, length), jnp.int32, sharding=sharding.by_rows(setup.mesh))
    prefill = decoding.prefill.lower(setup, room, weights, ids).compile()
    whole, row = array(jnp.int32), array(jnp.int32, rows)
    seen = array(jnp.bool_, rows, setup.shape.n_vocab)
    cursor = decoding.Cursor(row, row, seen, array(jnp.uint32, rows), whole)
    filters = generation.Options().filters
    decode = decoding.decode.lower(setup, weights, prefill.out_info, cursor, filters, whole, whole)
    return max(_beyond(setup, program, weights) for program in (prefill, decode.compile()))
