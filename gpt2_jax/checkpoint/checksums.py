"""Computes a tensor's checksum. It is a sum, so devices compute it in place, on any mesh.

docs/format.md defines it. Stored checkpoints depend on it: it must never change.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.model import noise

_STRIDE = np.uint32(0x9E3779B9)
_CHUNK = 2**16  # keeps numpy's temporaries in the cache


def _terms(words: noise.Uint32s, index: noise.Uint32s) -> noise.Uint32s:
    return noise.mix(words + (index + 1) * _STRIDE)


def on_host(tensor: np.ndarray) -> int:
    """Returns the checksum that `on_device` gives for the same values."""
    words, total = np.ascontiguousarray(tensor).reshape(-1).view(f"u{tensor.itemsize}"), 0
    for start in range(0, len(words), _CHUNK):
        chunk = words[start : start + _CHUNK].astype(np.uint32)
        index = np.arange(start, start + len(chunk), dtype=np.uint32)
        total += int(_terms(chunk, index).sum(dtype=np.uint32))
    return total % 2**32


@functools.partial(jax.jit, static_argnums=1)
def on_device(tensor: jax.Array, stacked: bool) -> tuple[jax.Array, jax.Array]:
    """Returns each layer's checksum (one in all if not `stacked`), and whether all is finite."""

    def one(layer: jax.Array) -> tuple[jax.Array, jax.Array]:
        words = jax.lax.bitcast_convert_type(layer, jnp.dtype(f"u{layer.dtype.itemsize}"))
        terms = _terms(words.astype(jnp.uint32), noise.indices(layer.shape))
        return terms.sum(dtype=jnp.uint32), jnp.isfinite(layer).all()

    sums, finite = jax.lax.map(one, tensor) if stacked else one(tensor)
    return sums.reshape(-1), finite.all()
