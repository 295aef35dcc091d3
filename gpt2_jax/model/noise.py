"""Makes random bits as a hash of a key and an element's index.

They are the same on any mesh and in any JAX version, and cost far less than Threefry.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_GOLDEN = np.uint32(0x9E3779B9)

Uint32s = TypeVar("Uint32s", jax.Array, np.ndarray)


def mix(x: Uint32s) -> Uint32s:
    """Applies MurmurHash3's finalizer, which is a bijection on uint32."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def fold(key: ArrayLike, *values: ArrayLike) -> jax.Array:
    """Returns a new uint32 key for each combination of values, which broadcast."""
    key = jnp.asarray(key, jnp.uint32)
    for value in values:
        key = mix(mix(key + _GOLDEN) ^ jnp.asarray(value, jnp.uint32))
    return key


def indices(dims: Sequence[int]) -> jax.Array:
    """Returns each element's row-major index, built by axis so that it shards like its array."""
    index = jnp.zeros(dims, jnp.uint32)
    for axis in range(len(dims)):
        stride = np.uint32(math.prod(dims[axis + 1 :]))
        index += jax.lax.broadcasted_iota(jnp.uint32, dims, axis) * stride
    return index


def bits(key: jax.Array, dims: Sequence[int]) -> jax.Array:
    """Returns random uint32 of the shape `dims`, which are the same on any mesh."""
    return mix(indices(dims) * _GOLDEN ^ key)


def dropped(x: jax.Array, keys: jax.Array, index: jax.Array, rate: float) -> jax.Array:
    """Returns x with some elements dropped.

    `keys` and `index` broadcast to it, and decide which.
    """
    keep = mix(index.astype(jnp.uint32) * _GOLDEN ^ keys) >= np.uint32(rate * 2**32)
    return jnp.where(keep, x / (1 - rate), 0)


def dropout(
    x: jax.Array, keys: jax.Array | None, positions: jax.Array, site: int, rate: float
) -> jax.Array:
    """Applies dropout to x [rows, length, width], or none if `keys` is None.

    `keys` [rows, length] holds the key of each token's sequence.

    A token's mask follows from its key and its position, wherever it stands in a row.
    """
    if keys is None or not rate:
        return x
    index = positions[..., None] * x.shape[-1] + jnp.arange(x.shape[-1])
    return dropped(x, fold(keys, site)[..., None], index, rate)


def round_stochastically(x: jax.Array, key: jax.Array) -> jax.Array:
    """Rounds float32 to bfloat16, up or down with the probabilities that make the mean exact."""
    noisy = jax.lax.bitcast_convert_type(x, jnp.uint32) + (bits(key, x.shape) >> 16)
    return jax.lax.bitcast_convert_type((noisy >> 16).astype(jnp.uint16), jnp.bfloat16)
