"""From logits [rows, vocabulary] to the next token. The options mean what transformers' do."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.model import noise

_FEW = 64  # up to this k, selecting is quicker than searching


class Filters(NamedTuple):
    """Traced, so new values compile nothing."""

    temperature: Any = 1.0  # 0 is greedy
    top_k: Any = 40  # 0 is off
    top_p: Any = 1.0
    repetition_penalty: Any = 1.0


def filtered(logits: jax.Array, seen: jax.Array, filters: Filters) -> jax.Array:
    """The logits to draw from, -inf for a token that is ruled out."""
    temperature, top_k, top_p, penalty = filters
    logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    # Shifted first, so that a tiny temperature cannot overflow the largest.
    logits = (logits - logits.max(-1, keepdims=True)) / jnp.where(temperature > 0, temperature, 1)

    def among_few(x: jax.Array) -> jax.Array:
        least = jax.lax.top_k(x, min(_FEW, x.shape[-1]))[0][:, top_k - 1, None]
        return jnp.where(x >= least, x, -jnp.inf)

    def among_many(x: jax.Array) -> jax.Array:
        return _keep_largest(x, jnp.ones_like(x), top_k)

    def nucleus(x: jax.Array) -> jax.Array:
        return _keep_largest(x, jax.nn.softmax(x), top_p)

    way = ((top_k > 0) & (top_k < logits.shape[-1])) * (1 + (top_k > _FEW))
    logits = jax.lax.switch(way, [lambda x: x, among_few, among_many], logits)
    return jax.lax.cond(top_p < 1, nucleus, lambda x: x, logits)


def _keep_largest(logits: jax.Array, mass: jax.Array, enough: Any) -> jax.Array:
    """Keeps the fewest largest logits whose mass is `enough`.

    No logit is positive, so their magnitudes' bits order them. The cut is found bit by bit,
    since sorting a vocabulary is slow on every device.
    """
    depth = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def refine(done: jax.Array, cut: jax.Array) -> jax.Array:
        deeper = cut | (1 << (30 - done))
        above = jnp.where(depth < deeper, mass, 0).sum(-1, keepdims=True)
        return jnp.where(above < enough, deeper, cut)

    cut = jax.lax.fori_loop(0, 31, refine, jnp.zeros((len(logits), 1), jnp.int32))
    return jnp.where(depth <= cut, logits, -jnp.inf)


def choose(logits: jax.Array, seen: jax.Array, filters: Filters, keys: jax.Array) -> jax.Array:
    """Draws by the Gumbel trick, with one key a row."""
    uniform = (noise.bits(keys[:, None], logits.shape[1:]).astype(jnp.float32) + 0.5) * 2.0**-32
    gumbel = -jnp.log(-jnp.log1p(-jnp.minimum(uniform, np.float32(1 - 2**-24))))
    scores = filtered(logits, seen, filters) + (filters.temperature > 0) * gumbel
    # A CPU's argmax takes one element at a time, with everything that is fused into it.
    return (scores == scores.max(-1, keepdims=True)).argmax(-1)
