"""Arranges weights as generation reads them: in the compute type, and with each block apart.

On a mesh they are whole on every device if they fit. Sharded ones are gathered for every token.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax import hosts, runtime, sharding
from gpt2_jax.model.config import ComputeConfig, is_matrix, is_stacked, weight_count
from gpt2_jax.model.products import Pair
from gpt2_jax.model.tensors import Weights
from gpt2_jax.weights import placement
from gpt2_jax.weights.source import Source

Array = TypeVar("Array", jax.Array, np.ndarray)


class Unstacked(NamedTuple):
    """Holds each block apart.

    In a loop, a CPU or GPU would copy it out of its stack for every token.
    """

    rest: Weights
    layers: list[Weights]


AnyWeights = Weights | Unstacked


def outside_blocks(weights: AnyWeights) -> Weights:
    return weights.rest if isinstance(weights, Unstacked) else weights


def _in_compute_type(setup: ComputeConfig, name: str, x: Array) -> Array:
    """An accelerator reads a narrower stored type faster than it would a widened copy."""
    widens = x.dtype.itemsize < setup.dtype.itemsize and setup.platform != "cpu"
    cast = is_matrix(name) and name != "wpe" and not widens and x.dtype != setup.dtype
    return x.astype(setup.dtype) if cast else x


def _apart(setup: ComputeConfig) -> bool:
    return setup.platform == "gpu" or (setup.platform, setup.mesh.size) == ("cpu", 1)


def arranged(setup: ComputeConfig, weights: Weights, apart: bool | None = None) -> AnyWeights:
    """Returns the weights for generation.

    It empties the dict `weights`, so that each tensor can be freed once it is converted.
    """
    result = Unstacked({}, [{} for _ in range(setup.shape.n_layer)])
    apart = _apart(setup) if apart is None else apart
    for name in list(weights):
        x = _in_compute_type(setup, name, weights.pop(name))
        if name == setup.shape.output_table and setup.platform == "gpu":
            x = jnp.pad(x, [(0, -len(x) % 8), (0, 0)])  # or cuBLAS gets a padded copy every token
        if apart and is_stacked(name):
            for layer, part in zip(result.layers, jnp.unstack(x), strict=True):
                layer[name] = part
        else:
            result.rest[name] = x
    return result if apart else result.rest


def is_sharded(weights: AnyWeights) -> bool:
    return not all(x.sharding.is_fully_replicated for x in jax.tree.leaves(weights))


def copy_bytes(setup: ComputeConfig) -> int:
    """Returns the size of all weights in the compute type, with the positions in float32."""
    shape = setup.shape
    return weight_count(shape) * setup.dtype.itemsize + 4 * shape.n_ctx * shape.n_embd


@functools.partial(jax.jit, static_argnums=0)
def gather(setup: ComputeConfig, weights: Weights) -> Weights:
    """Returns a copy in the compute type that is whole on every device."""
    everywhere = sharding.replicated(setup.mesh)

    def whole(name: str, x: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(_in_compute_type(setup, name, x), everywhere)

    # Layer by layer, since gathering takes a second buffer of the size of what is gathered.
    stacks = {name: x for name, x in weights.items() if is_stacked(name)}
    stacks = jax.lax.map(lambda layer: {n: whole(n, x) for n, x in layer.items()}, stacks)
    rest = {name: whole(name, x) for name, x in weights.items() if name not in stacks}
    return jax.lax.with_sharding_constraint(stacks | rest, everywhere)


def _has_room(setup: ComputeConfig, size: int) -> bool:
    """Whether `size` bytes leave a third of each device's free memory for the caches."""
    crowded = 3 * size > 2 * runtime.free_memory(setup.mesh.local_devices[0])
    return not hosts.largest(crowded)[0]


def beside(setup: ComputeConfig, stored: Weights) -> AnyWeights:
    """Returns a copy of `stored` for generating, or `stored` itself if there is no room."""
    sharded = is_sharded(stored)
    if _has_room(setup, copy_bytes(setup)):
        return arranged(setup, gather(setup, stored) if sharded else dict(stored))
    if sharded and _has_room(setup, copy_bytes(setup) // setup.mesh.size):
        return arranged(setup, dict(stored))
    return stored


def load(setup: ComputeConfig, source: Source) -> AnyWeights:
    """Loads a model that only generates. Its stored precision never reaches the devices."""

    whole = setup.mesh.size > 1 and _has_room(setup, copy_bytes(setup))
    narrowed = source.mapped(lambda read, name: _in_compute_type(setup, name, read(name)))
    return arranged(setup, placement.place(narrowed, setup.mesh, whole=whole))


Through = Callable[[Weights, jax.Array, jax.Array | int, Pair | None], tuple[jax.Array, Pair]]


def walk(
    through: Through, weights: AnyWeights, x: jax.Array, cache: list[Pair] | None
) -> tuple[jax.Array, list[Pair]]:
    """Runs x through the blocks, and returns it with each block's new keys and values.

    Each block is `through(its weights, x, its number, its cache)`.
    """
    if isinstance(weights, Unstacked):
        present = []
        for number, layer in enumerate(weights.layers):
            x, new = through(layer, x, number, cache[number] if cache else None)
            present.append(new)
        return x, present
    stacks = {name: value for name, value in weights.items() if is_stacked(name)}
    items = stacks, jnp.arange(len(stacks["h/ln_1/g"])), cache[0] if cache else None
    x, new = jax.lax.scan(lambda x, item: through(item[0], x, *item[1:]), x, items)
    return x, [new]
