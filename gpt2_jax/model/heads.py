"""Computes the heads on the last norm's output.

All but the one that looks ahead are transformers'.
"""

import jax
import jax.numpy as jnp

from gpt2_jax.model.config import ComputeConfig
from gpt2_jax.model.tensors import Weights

# A few of GPT-2's last features are hundreds of times the others. Bounded, they drown no other,
# and amplified, they let a new head learn within an epoch at the rate that suits the blocks.
_GAIN = 20.0


def outputs(
    setup: ComputeConfig, weights: Weights, hidden: jax.Array, positions: jax.Array, real: jax.Array
) -> jax.Array:
    """Returns the head's float32 [rows, length, outputs] for hidden [rows, length, width].

    `positions` and `real`, which is false at padding, are [rows, length]. They show where each
    sequence of a row ends.
    """
    hidden = hidden.astype(jnp.float32)

    def times(features: jax.Array, name: str) -> jax.Array:
        return jnp.einsum("btd,do->bto", features, weights[name], precision="highest")

    found = times(hidden, "head/w") + weights.get("head/b", 0.0)
    if not setup.shape.lookahead:
        return found
    ahead = times(_GAIN * jnp.tanh(hidden), "head/ahead")
    *near, far = jnp.split(ahead, setup.shape.lookahead + 2, axis=-1)
    last, index = _last_of_sequence(positions, real), jnp.arange(hidden.shape[1])
    for distance, votes in enumerate(near):
        found += jnp.where((index + distance <= last)[..., None], jnp.roll(votes, -distance, 1), 0)
    # The last token has read the whole sequence.
    return found + jnp.take_along_axis(far, last[..., None], axis=1)


def _last_of_sequence(positions: jax.Array, real: jax.Array) -> jax.Array:
    """[rows, length]: the index in its row at which each token's sequence ends."""
    length = positions.shape[1]
    goes_on = jnp.pad(((positions > 0) & real)[:, 1:], ((0, 0), (0, 1)))
    return jax.lax.cummin(jnp.where(goes_on, length, jnp.arange(length)), axis=1, reverse=True)
