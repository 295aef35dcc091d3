"""Defines SM3-II (Anil et al., 2019). optax's keeps a full-size buffer even without momentum."""

import jax
import jax.numpy as jnp
import optax

from gpt2_jax.step.optimizers.base import Optimizer, Slots, Update, averaged, zeros

DEFAULTS = {"learning_rate": 3e-4, "momentum": 0.0, "beta2": 1.0, "epsilon": 1e-8}
SCRATCH_RATE = 1e-2


def rule(settings: Optimizer, name: str, dims: tuple[int, ...]) -> optax.GradientTransformation:
    """Returns SM3 for one tensor."""
    beta2, matrix = settings.beta2, len(dims) == 2

    def init(weight: jax.Array) -> Slots:
        return zeros(row_cover=dims[:1], column_cover=dims[1:]) if matrix else zeros(row_cover=dims)

    def update(grad: jax.Array, slots: Slots, weight: jax.Array) -> Update:
        cover = slots["row_cover"]
        if matrix:
            cover = jnp.minimum(cover[:, None], slots["column_cover"])
        square = beta2 * cover + (1 if beta2 == 1 else 1 - beta2) * jnp.square(grad)
        direction = jnp.where(square > 0, grad * jax.lax.rsqrt(square + settings.epsilon), 0)
        if matrix:
            return direction, {"row_cover": square.max(1), "column_cover": square.max(0)}
        return direction, {"row_cover": square}

    return averaged(optax.GradientTransformation(init, update), settings.momentum)
