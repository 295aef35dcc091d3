"""Defines what an optimizer is given, and how it names its statistics."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

Slots = dict[str, jax.Array]  # one tensor's statistics, under the names that checkpoints use
Update = tuple[jax.Array, Slots]  # a direction to descend in, and the new statistics


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """Holds an optimizer's name and its hyperparameters, but for the learning rate."""

    name: str
    momentum: float = 0.0
    beta2: float = 1.0
    epsilon: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float = 0.0
    compute: str = "float32"  # of an optimizer's own matrix products


def zeros(**dims: tuple[int, ...]) -> Slots:
    """Returns statistics of zero with these shapes. The one called `count` is an integer."""
    return {name: jnp.zeros(own, "i4" if name == "count" else "f4") for name, own in dims.items()}


def averaged(rule: optax.GradientTransformation, decay: float) -> optax.GradientTransformation:
    """Follows the running mean of `rule`'s directions, if `decay` is above 0."""

    def init(weight: jax.Array) -> Slots:
        return rule.init(weight) | zeros(count=(), momentum=weight.shape)

    def update(grad: jax.Array, slots: Slots, weight: jax.Array) -> Update:
        direction, new = rule.update(grad, slots, weight)
        momentum = decay * slots["momentum"] + (1 - decay) * direction
        return momentum, new | {"count": slots["count"] + 1, "momentum": momentum}

    return optax.GradientTransformation(init, update) if decay else rule
