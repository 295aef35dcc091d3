"""Weights as generation reads them: in the compute type, and with each block apart."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax import hosts, runtime
from gpt2_jax.model.products import Pair
from gpt2_jax.model.setup import Setup
from gpt2_jax.model.shape import is_matrix, is_stacked
from gpt2_jax.model.tensors import Weights
from gpt2_jax.weights import placement
from gpt2_jax.weights.source import ReadTensor, Source

Array = TypeVar("Array", jax.Array, np.ndarray)


class Unstacked(NamedTuple):
    """Each block apart. In a loop, a CPU or GPU would copy it out of its stack for every token."""

    rest: Weights
    layers: list[Weights]


AnyWeights = Weights | Unstacked


def outside_blocks(weights: AnyWeights) -> Weights:
    return weights.rest if isinstance(weights, Unstacked) else weights


def _in_compute_type(setup: Setup, name: str, x: Array) -> Array:
    """An accelerator reads a narrower stored type faster than it would a widened copy."""
    widens = x.dtype.itemsize < setup.dtype.itemsize and setup.platform != "cpu"
    cast = is_matrix(name) and name != "wpe" and not widens and x.dtype != setup.dtype
    return x.astype(setup.dtype) if cast else x


def _apart(setup: Setup) -> bool:
    return setup.platform == "gpu" or (setup.platform, setup.mesh.size) == ("cpu", 1)


def arranged(setup: Setup, weights: Weights, apart: bool | None = None) -> AnyWeights:
    """Empties the dict `weights`, so that each tensor can be freed once it is converted."""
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


def beside(setup: Setup, stored: Weights) -> AnyWeights:
    """A copy of `stored` for generating, or `stored` itself where that would crowd the device."""
    copy = sum(x.size for x in stored.values()) * setup.dtype.itemsize // setup.mesh.size
    crowded = 3 * copy > 2 * runtime.free_memory(setup.mesh.local_devices[0])
    return stored if hosts.largest(crowded)[0] else arranged(setup, dict(stored))


def load(setup: Setup, source: Source) -> AnyWeights:
    """For a model that only generates. Its stored precision never reaches the devices."""

    @contextlib.contextmanager
    def opened() -> Iterator[ReadTensor]:
        with source.open() as read:
            yield lambda name: _in_compute_type(setup, name, read(name))

    return arranged(setup, placement.place(dataclasses.replace(source, open=opened), setup.mesh))


Through = Callable[[Weights, jax.Array, jax.Array | int, Pair | None], tuple[jax.Array, Pair]]


def walk(
    through: Through, weights: AnyWeights, x: jax.Array, cache: list[Pair] | None
) -> tuple[jax.Array, list[Pair]]:
    """`through(a block's weights, x, its number, its cache)` gives x and new keys and values."""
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
