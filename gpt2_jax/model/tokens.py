"""Defines what the model reads."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Tokens(NamedTuple):
    """Holds the model's input. Each field is int32 [rows, length]."""

    ids: jax.Array
    positions: jax.Array  # in the token's own sequence
    # Where sequences share a row, a token sees only those of its segment.
    segments: jax.Array | None = None
    # Where a segment forks: 0 in its trunk, and from 1 in each branch, which sees no other branch.
    branches: jax.Array | None = None

    @classmethod
    def plain(cls, ids: jax.Array, start: jax.Array | int = 0) -> "Tokens":
        """Returns one sequence a row, from position `start` ([rows, 1] or a scalar) on."""
        return cls(ids, jnp.broadcast_to(start + jnp.arange(ids.shape[1]), ids.shape))
