"""Defines Adam (Kingma and Ba, 2015). The decoupled decay is common to all optimizers."""

import jax
import optax

from gpt2_jax.step.optimizers.base import Optimizer, Slots, Update, zeros

DEFAULTS = {"learning_rate": 1e-4, "momentum": 0.9, "beta2": 0.999, "epsilon": 1e-8}
SCRATCH_RATE = 1e-3


def rule(settings: Optimizer, name: str, dims: tuple[int, ...]) -> optax.GradientTransformation:
    """Returns Adam for one tensor."""
    scale = optax.scale_by_adam(settings.momentum, settings.beta2, settings.epsilon)

    def update(grad: jax.Array, slots: Slots, weight: jax.Array) -> Update:
        state = optax.ScaleByAdamState(slots["count"], slots["momentum"], slots["square"])
        direction, state = scale.update(grad, state)
        return direction, {"count": state.count, "momentum": state.mu, "square": state.nu}

    return optax.GradientTransformation(
        lambda _: zeros(count=(), momentum=dims, square=dims), update
    )
