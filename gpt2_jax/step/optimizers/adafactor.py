"""Defines Adafactor (Shazeer and Stern, 2018), without optax's scaling by the weight's size."""

import jax
import jax.numpy as jnp
import optax

from gpt2_jax.step.optimizers.base import Optimizer, Slots, Update, averaged

DEFAULTS = {"learning_rate": 1e-4, "momentum": 0.0, "beta2": 1.0, "epsilon": 1e-30}
SCRATCH_RATE = 1e-3
_LEAST_FACTORED = 128


def rule(settings: Optimizer, name: str, dims: tuple[int, ...]) -> optax.GradientTransformation:
    """Returns Adafactor for one tensor. `beta2` caps the paper's decay."""
    factored = len(dims) > 1 and sorted(dims)[-2] >= _LEAST_FACTORED
    fields = {"row_square": "v_row", "column_square": "v_col"} if factored else {"square": "v"}
    fields["count"] = "count"

    def decay(count: jax.Array, exponent: float) -> jax.Array:
        return jnp.minimum(1 - (count + 1.0) ** -exponent, settings.beta2)

    scale = optax.scale_by_factored_rms(
        epsilon=settings.epsilon, min_dim_size_to_factor=_LEAST_FACTORED, decay_rate_fn=decay
    )

    def named(state: optax.FactoredState) -> Slots:
        return {slot: getattr(state, field) for slot, field in fields.items()}

    def update(grad: jax.Array, slots: Slots, weight: jax.Array) -> Update:
        state = scale.init(weight)._replace(**{fields[slot]: slots[slot] for slot in fields})
        direction, state = scale.update(grad, state, weight)
        return optax.clip_by_block_rms(1.0).update(direction, optax.EmptyState())[0], named(state)

    own = optax.GradientTransformation(lambda weight: named(scale.init(weight)), update)
    return averaged(own, settings.momentum)
