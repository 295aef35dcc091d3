"""Memory on one device as the compiler gives it, for each program that a run executes."""

import dataclasses
import functools
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.export
from jax.stages import Compiled, Wrapped

from gpt2_jax import runtime
from gpt2_jax.evaluation.validation import one_pass
from gpt2_jax.generation import batching
from gpt2_jax.model.config import ComputeConfig
from gpt2_jax.planning import estimate
from gpt2_jax.step import steps
from gpt2_jax.step.state import StepConfig, abstract_state, shardings


class Step(NamedTuple):
    need: int | None  # bytes beside the state; None if the compiler gives no figure
    program: Compiled | None  # None if the compiler refuses it for its size


def inference_setup(recipe: StepConfig, any_length: bool = False) -> ComputeConfig:
    kernel = "xla" if any_length else recipe.setup.kernel
    return dataclasses.replace(recipe.setup, dropout=0.0, remat="full", kernel=kernel)


def _compiled(
    setup: ComputeConfig, jitted: Wrapped, arguments: Sequence[Any], **options: Any
) -> Compiled:
    if setup.platform == "tpu" != jax.default_backend() and setup.kernel == "splash":
        # Without a chip, JAX would write a Pallas kernel in a version newer than libtpu reads.
        exported = jax.export.export(jitted, platforms=["tpu"])(*arguments)
        jitted = jax.jit(exported.call, **options)
    return jitted.lower(*arguments).compile()


def compiled_step(recipe: StepConfig) -> Compiled:
    arguments = steps.abstract_arguments(recipe)
    results = shardings((arguments[0], arguments[2]))
    step = steps.jitted_step(recipe)
    return _compiled(recipe.setup, step, arguments, donate_argnums=0, out_shardings=results)


def step_text(recipe: StepConfig, compiled: Compiled) -> str:
    """Returns a step as compiled. JAX 0.7 keeps no text for an absent GPU, but can dump one."""
    if text := compiled.as_text():
        return text
    lowered = steps.jitted_step(recipe).lower(*steps.abstract_arguments(recipe))
    with tempfile.TemporaryDirectory() as folder:
        lowered.compile({"xla_dump_to": folder})
        return next(Path(folder).glob("*after_optimizations.txt")).read_text("utf-8")


def _beyond(setup: ComputeConfig, compiled: Compiled, resident: Any) -> int | None:
    """A program's peak, less those of its arguments that are always there.

    An old libtpu reports zeros. A figure that does not even cover the arguments is no figure.
    """
    memory, held = compiled.memory_analysis(), estimate.device_bytes(resident)
    if memory is None:
        return None
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    peaks = [memory.argument_size_in_bytes + memory.temp_size_in_bytes + results]
    if setup.platform == "tpu":  # elsewhere this one may leave out the temporaries
        peaks.insert(0, memory.peak_memory_in_bytes)
    return next((peak - held for peak in peaks if peak > held), None)


def step(recipe: StepConfig, limit: int) -> Step:
    """Compiles an update for devices of `limit` bytes."""
    state = abstract_state(recipe)
    try:
        compiled = compiled_step(recipe)
    except jax.errors.JaxRuntimeError as error:
        if not runtime.is_out_of_memory(error):
            raise
        used = re.search(r"(?:Used |temporaries \()([\d.]+)G", str(error))
        held = estimate.device_bytes(state)  # the TPU compiler's figure counts it
        peak = int(float(used[1]) * runtime.GIB) if used else held + estimate.step(recipe)
        return Step(max(peak, limit + 1) - held, None)
    return Step(_beyond(recipe.setup, compiled, state), compiled)


def validation_program(recipe: StepConfig) -> tuple[Wrapped, Sequence[Any]]:
    """The function, and its abstract arguments, of which the weights come first."""
    setup, weights = inference_setup(recipe), abstract_state(recipe).weights
    score = jax.jit(functools.partial(one_pass, setup, recipe.layout))
    return score, (weights, recipe.layout.abstract(1))


def validation(recipe: StepConfig) -> int | None:
    score, arguments = validation_program(recipe)
    return _beyond(recipe.setup, _compiled(recipe.setup, score, arguments), arguments[0])


def sampling(recipe: StepConfig, length: int, room: int, free: int) -> int | None:
    setup, weights = inference_setup(recipe, any_length=True), abstract_state(recipe).weights
    peak = functools.partial(_beyond, setup)
    return batching.sample_bytes(setup, weights, length, room, free, peak)
