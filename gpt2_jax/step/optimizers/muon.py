"""Defines Muon (Jordan et al., 2024) for the blocks' matrices, with Adam for the rest.

It is `optax.contrib.muon` with `consistent_rms=0.2`, whose updates are as large as Adam's, so one
rate serves both. optax's multiplies in float32 alone, which a T4 does eight times more slowly.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from gpt2_jax.model.config import is_matrix, is_stacked
from gpt2_jax.step.optimizers import adamw
from gpt2_jax.step.optimizers.base import Optimizer, Slots, Update, zeros

DEFAULTS = {"learning_rate": 1e-4, "momentum": 0.95, "beta2": 0.999, "epsilon": 1e-8}
SCRATCH_RATE = 3e-3
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_RMS = 0.2


def rule(settings: Optimizer, name: str, dims: tuple[int, ...]) -> optax.GradientTransformation:
    """Returns Muon for a block's matrix, and Adam for any other tensor."""
    if not (is_stacked(name) and is_matrix(name)):
        adam = dataclasses.replace(settings, momentum=adamw.DEFAULTS["momentum"])
        return adamw.rule(adam, name, dims)
    beta = settings.momentum

    def update(grad: jax.Array, slots: Slots, weight: jax.Array) -> Update:
        count, momentum = slots["count"] + 1, beta * slots["momentum"] + (1 - beta) * grad
        # Nesterov's look ahead, with each part's bias corrected.
        ahead = beta * momentum / (1 - beta ** (count + 1)) + (1 - beta) * grad / (1 - beta**count)
        direction = _orthogonalized(ahead / (jnp.linalg.norm(ahead) + settings.epsilon), settings)
        return direction * _RMS * max(dims) ** 0.5, {"count": count, "momentum": momentum}

    return optax.GradientTransformation(lambda _: zeros(count=(), momentum=dims), update)


def _orthogonalized(x: jax.Array, settings: Optimizer) -> jax.Array:
    """Brings every singular value near 1, by Newton-Schulz iterations."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalized(x.T, settings).T

    def times(a: jax.Array, b: jax.Array) -> jax.Array:
        narrow = (a.astype(settings.compute), b.astype(settings.compute))
        return jnp.matmul(*narrow, preferred_element_type=jnp.float32)

    def iterate(_: jax.Array, x: jax.Array) -> jax.Array:
        a, b, c = _COEFFICIENTS
        gram = times(x, x.T)
        return a * x + times(b * gram + c * times(gram, gram), x)

    return jax.lax.fori_loop(0, _ITERATIONS, iterate, x)
