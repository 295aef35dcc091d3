"""Causal attention. Queries, keys and values are [rows, heads, length, head size]."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gpt2_jax import sharding
from gpt2_jax.model import noise
from gpt2_jax.model.products import contract, product
from gpt2_jax.model.setup import Setup

MASKED = -1e30  # scores are float32 in every precision, so this stays finite
QUERY_BLOCK = 256


class Past(NamedTuple):
    """One layer's cache, of which each row has filled `length` positions."""

    keys: jax.Array
    values: jax.Array
    length: jax.Array  # [rows]


def attend(
    setup: Setup, q: jax.Array, k: jax.Array, v: jax.Array, keys: jax.Array | None
) -> jax.Array:
    """`q` is already scaled. `keys` are the rows' dropout keys."""
    if setup.kernel == "xla":
        return _in_blocks(setup, q, k, v, keys)
    # The compiler cannot split a kernel, so each device gets its own rows and heads.
    heads, spec = q.shape[1], P(sharding.ROWS, "tensor")
    spare = [(0, 0), (0, -heads % setup.mesh.shape["tensor"]), (0, 0), (0, 0)]
    kernel = jax.shard_map(
        functools.partial(_kernel, setup),
        mesh=setup.mesh,
        in_specs=spec,
        out_specs=spec,
        check_vma=False,
    )
    return kernel(*(jnp.pad(x, spare) for x in (q, k, v)))[:, :heads]


def _kernel(setup: Setup, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    if setup.kernel == "splash":
        from gpt2_jax.model import splash  # Pallas is slow to import

        return splash.attend(q, k, v, interpret=setup.platform != "tpu")
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.dot_product_attention(
        q, k, v, scale=1.0, is_causal=True, implementation="cudnn"
    ).swapaxes(1, 2)


def _in_blocks(
    setup: Setup, q: jax.Array, k: jax.Array, v: jax.Array, keys: jax.Array | None
) -> jax.Array:
    """Each block of queries meets only the keys up to its end, which skips most masked pairs."""
    length, outputs = q.shape[2], []
    for block, start in enumerate(range(0, length, QUERY_BLOCK)):
        end = min(start + QUERY_BLOCK, length)
        scores = product("bhqd,bhkd->bhqk", setup, True, q[:, :, start:end], k[:, :, :end])
        visible = jnp.arange(start, end)[:, None] >= jnp.arange(end)
        odds = jax.nn.softmax(jnp.where(visible, scores, MASKED))
        odds = noise.dropout(odds, keys, block, setup.dropout).astype(setup.dtype)
        outputs.append(product("bhqk,bhkd->bhqd", setup, False, odds, v[:, :, :end]))
    return jnp.concatenate(outputs, axis=2).astype(setup.dtype)


def attend_to_past(setup: Setup, q: jax.Array, k: jax.Array, v: jax.Array, past: Past) -> jax.Array:
    """One new position a row attends to the cache and to itself."""
    visible = jnp.arange(past.keys.shape[2]) < past.length[:, None, None, None]
    earlier = jnp.where(visible, contract("bhqd,bhkd->bhqk", setup, q, past.keys), MASKED)
    own = jnp.sum(q.astype(jnp.float32) * k, axis=-1, keepdims=True)
    odds = jax.nn.softmax(jnp.concatenate([earlier, own], axis=-1))
    mixed = contract("bhqk,bhkd->bhqd", setup, odds[..., :-1], past.values) + odds[..., -1:] * v
    return mixed.astype(setup.dtype)
