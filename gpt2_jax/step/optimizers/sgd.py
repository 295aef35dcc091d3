"""Defines gradient descent, with momentum as PyTorch has it."""

import jax
import optax

from gpt2_jax.step.optimizers.base import Optimizer, Slots, Update, zeros

DEFAULTS = {"learning_rate": 1e-3, "momentum": 0.0, "beta2": 1.0, "epsilon": 0.0}
SCRATCH_RATE = 0.1


def rule(settings: Optimizer, name: str, dims: tuple[int, ...]) -> optax.GradientTransformation:
    """Returns gradient descent for one tensor."""

    def update(grad: jax.Array, slots: Slots, weight: jax.Array) -> Update:
        if not settings.momentum:
            return grad, {}
        momentum = grad + settings.momentum * slots["momentum"]
        return momentum, {"momentum": momentum}

    return optax.GradientTransformation(
        lambda _: zeros(momentum=dims) if settings.momentum else {}, update
    )
