"""The norm and the activations.

They compute in float32, but read and write the compute type. Their gradients are written out so
that they keep only their input: JAX's own would keep several float32 arrays of its size.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from gpt2_jax.model.products import Pair

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}


def _standardized(x: jax.Array, epsilon: float) -> Pair:
    """And the factor that scaled it."""
    x = x.astype(jnp.float32)  # the residual stream's square overflows float16
    x -= x.mean(-1, keepdims=True)
    factor = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
    return x * factor, factor


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def layer_norm(epsilon: float, x: jax.Array, gain: jax.Array, bias: jax.Array) -> jax.Array:
    """x: [rows, length, width]"""
    return (_standardized(x, epsilon)[0] * gain + bias).astype(x.dtype)


def _norm_gradients(epsilon: float, saved: Pair, grad: jax.Array) -> tuple[jax.Array, ...]:
    x, gain = saved
    (y, factor), grad = _standardized(x, epsilon), grad.astype(jnp.float32)
    y_grad = grad * gain
    x_grad = y_grad - y_grad.mean(-1, keepdims=True) - y * (y_grad * y).mean(-1, keepdims=True)
    return (x_grad * factor).astype(x.dtype), (grad * y).sum((0, 1)), grad.sum((0, 1))


layer_norm.defvjp(lambda e, x, g, b: (layer_norm(e, x, g, b), (x, g)), _norm_gradients)


def _activated(name: str, x: jax.Array) -> jax.Array:
    return ACTIVATIONS[name](x.astype(jnp.float32)).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def activation(name: str, x: jax.Array) -> jax.Array:
    return _activated(name, x)


def _activation_gradient(name: str, x: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    return jax.vjp(functools.partial(_activated, name), x)[1](grad)


activation.defvjp(lambda name, x: (_activated(name, x), x), _activation_gradient)
