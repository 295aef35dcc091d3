"""Causal attention. Queries, keys and values are [rows, heads, length, head size]."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gpt2_jax import sharding
from gpt2_jax.model import noise
from gpt2_jax.model.products import contract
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


# Written out by hand, since JAX's own gradient passes over the scores twice as often.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_blocks(
    setup: Setup, q: jax.Array, k: jax.Array, v: jax.Array, keys: jax.Array | None
) -> jax.Array:
    """Each block of queries meets only the keys up to its end, which skips most masked pairs."""
    return _forward(setup, q, k, v, keys)[0]


def _spans(length: int) -> list[tuple[int, int]]:
    return [(start, min(start + QUERY_BLOCK, length)) for start in range(0, length, QUERY_BLOCK)]


def _forward(setup: Setup, q: jax.Array, k: jax.Array, v: jax.Array, keys: Any) -> tuple:
    """The odds are left unnormalised: dividing the outputs is cheaper."""
    all_odds, totals, outputs = [], [], []
    for block, (start, end) in enumerate(_spans(q.shape[2])):
        scores = contract("bhqd,bhkd->bhqk", setup, q[:, :, start:end], k[:, :, :end])
        scores += jnp.where(jnp.arange(start, end)[:, None] >= jnp.arange(end), 0, MASKED)
        odds = jnp.exp(scores - scores.max(-1, keepdims=True))
        totals.append(odds.sum(-1, keepdims=True))
        all_odds.append(odds.astype(setup.dtype))
        kept = noise.dropout(odds, keys, block, setup.dropout)
        outputs.append(contract("bhqk,bhkd->bhqd", setup, kept, v[:, :, :end]))
    total = jnp.concatenate(totals, axis=2)
    output = jnp.concatenate(outputs, axis=2) / total
    return output.astype(setup.dtype), (q, k, v, keys, all_odds, total, output)


def _backward(setup: Setup, saved: tuple, grad: jax.Array) -> tuple:
    q, k, v, keys, all_odds, total, output = saved
    grad = (grad / total).astype(setup.dtype)
    mean = jnp.sum(grad * output, axis=-1, keepdims=True)  # of the odds' gradient, under the odds
    q_grads, k_grad, v_grad = [], jnp.zeros(()), jnp.zeros(())
    for block, (start, end) in enumerate(_spans(q.shape[2])):
        drop = functools.partial(noise.dropout, keys=keys, site=block, rate=setup.dropout)
        odds, rows = all_odds[block].astype(jnp.float32), (..., slice(start, end), slice(None))
        odds_grad = drop(contract("bhqd,bhkd->bhqk", setup, grad[rows], v[:, :, :end]))
        scores_grad = odds * (odds_grad - mean[rows])
        q_grads.append(contract("bhqk,bhkd->bhqd", setup, scores_grad, k[:, :, :end], wide=False))
        # As [head size, keys], so that the operand to transpose is the small one.
        later = [(0, 0)] * 3 + [(0, q.shape[2] - end)]
        k_grad += jnp.pad(contract("bhqd,bhqk->bhdk", setup, q[rows], scores_grad), later)
        v_grad += jnp.pad(contract("bhqd,bhqk->bhdk", setup, grad[rows], drop(odds)), later)
    grads = jnp.concatenate(q_grads, axis=2), jnp.swapaxes(k_grad, 2, 3), jnp.swapaxes(v_grad, 2, 3)
    return *(x.astype(setup.dtype) for x in grads), None


_in_blocks.defvjp(_forward, _backward)


def attend_to_past(setup: Setup, q: jax.Array, k: jax.Array, v: jax.Array, past: Past) -> jax.Array:
    """One new position a row attends to the cache and to itself."""
    visible = jnp.arange(past.keys.shape[2]) < past.length[:, None, None, None]
    earlier = jnp.where(visible, contract("bhqd,bhkd->bhqk", setup, q, past.keys), MASKED)
    own = jnp.sum(q.astype(jnp.float32) * k, axis=-1, keepdims=True)
    odds = jax.nn.softmax(jnp.concatenate([earlier, own], axis=-1))
    mixed = contract("bhqk,bhkd->bhqd", setup, odds[..., :-1], past.values) + odds[..., -1:] * v
    return mixed.astype(setup.dtype)
