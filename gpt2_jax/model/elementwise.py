"""The norm and the activations.

They compute in float32, but read and write the compute type. Their gradients are written out so
that they keep only their input: JAX's own would keep several float32 arrays of its size.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from gpt2_jax.model.config import ComputeConfig
from gpt2_jax.model.products import Pair, written

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}


def _statistics(setup: ComputeConfig, x: jax.Array) -> Pair:
    """Each token's mean, and the inverse of its deviation."""
    x = x.astype(jnp.float32)  # the residual stream's square overflows float16
    mean = x.mean(-1, keepdims=True)
    if setup.compute == "float16":
        # A T4 would read x twice for the other form. What this one loses is far below the rounding.
        variance = jnp.maximum(jnp.square(x).mean(-1, keepdims=True) - jnp.square(mean), 0)
    else:
        variance = jnp.square(x - mean).mean(-1, keepdims=True)
    return mean, jax.lax.rsqrt(variance + setup.shape.epsilon)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def layer_norm(setup: ComputeConfig, x: jax.Array, gain: jax.Array, bias: jax.Array) -> jax.Array:
    """Normalizes each token of x [rows, length, width]."""
    mean, factor = _statistics(setup, x)
    return ((x - mean) * factor * gain + bias).astype(x.dtype)


def _norm_gradients(setup: ComputeConfig, saved: Pair, grad: jax.Array) -> tuple[jax.Array, ...]:
    x, gain = saved
    # Or the gain's gradient would be summed from a float32 copy of the normalised input.
    (mean, factor), grad = written(setup, _statistics(setup, x)), grad.astype(jnp.float32)
    y, y_grad = (x - mean) * factor, grad * gain
    x_grad = y_grad - y_grad.mean(-1, keepdims=True) - y * (y_grad * y).mean(-1, keepdims=True)
    return (x_grad * factor).astype(x.dtype), (grad * y).sum((0, 1)), grad.sum((0, 1))


layer_norm.defvjp(lambda how, x, g, b: (layer_norm(how, x, g, b), (x, g)), _norm_gradients)


def _activated(name: str, x: jax.Array) -> jax.Array:
    return ACTIVATIONS[name](x.astype(jnp.float32)).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def activation(name: str, x: jax.Array) -> jax.Array:
    return _activated(name, x)


def _activation_gradient(name: str, x: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    return jax.vjp(functools.partial(_activated, name), x)[1](grad)


activation.defvjp(lambda name, x: (_activated(name, x), x), _activation_gradient)
