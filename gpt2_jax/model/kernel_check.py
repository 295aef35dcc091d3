"""Tries a fused attention kernel on this device before anything relies on it.

A chip's name does not say whether its kernel works: that depends on JAX, libtpu or cuDNN too.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax import hosts, sharding
from gpt2_jax.errors import notice
from gpt2_jax.model import attention
from gpt2_jax.model.setup import Setup
from gpt2_jax.model.shape import Shape
from gpt2_jax.model.tokens import Tokens

TOLERANCE = 0.03  # rounding to bfloat16 gives about 0.005
_ROWS, _HEADS = 2, 2

_passed: set[tuple[str, int, int, str]] = set()
_failed: dict[str, str] = {}


def forget() -> None:
    """Has every kernel tried again."""
    _passed.clear()
    _failed.clear()


def fault(kernel: str, head_size: int, length: int, compute: str) -> str | None:
    """Why the kernel cannot be used, or None. All hosts must call this together.

    Only a first call does any work, and a kernel that failed at one size is used at none.
    """
    case = (kernel, head_size, length, compute)
    if kernel not in _failed and case not in _passed:
        found = _fault_here(*case)
        if hosts.largest(found is not None)[0]:
            _failed[kernel] = found or "it failed on another host"
            notice(f"Going on with XLA's attention instead of {kernel}: {_failed[kernel]}")
        else:
            _passed.add(case)
    return _failed.get(kernel)


def _fault_here(kernel: str, head_size: int, length: int, compute: str) -> str | None:
    try:
        found = error(kernel, head_size, length, compute)
    except Exception as problem:  # each layer under a kernel has its own kinds
        return f"it raised {described(problem)}"
    return None if found <= TOLERANCE else f"its results are off by {found:.1%}"


def error(kernel: str, head_size: int, length: int, compute: str) -> float:
    """How far the output and the gradients are from XLA's in float32, at the worst position."""
    device = jax.local_devices()[0]
    shape = Shape(n_layer=1, n_head=_HEADS, n_embd=_HEADS * head_size, n_ctx=length)
    plain = Setup(shape, sharding.make_mesh((1, 1, 1), [device]), platform=device.platform)
    fused = dataclasses.replace(plain, kernel=kernel, compute=compute)
    # Queries, keys, values and the output's gradient.
    inputs = np.random.default_rng(0).normal(size=(4, _ROWS, _HEADS, length, head_size))
    inputs[0] *= 2  # scores that differ enough for a wrong mask to show
    inputs = inputs.astype(fused.dtype)
    got, expected = (
        np.asarray(jax.jit(functools.partial(_both_ways, setup))(inputs))
        for setup in (fused, plain)
    )

    def sizes(x: np.ndarray) -> np.ndarray:  # [4, length]
        return np.sqrt(np.square(x, dtype=np.float64).mean((1, 2, 4)))

    scale = np.maximum(sizes(expected), sizes(expected).mean(1, keepdims=True))
    return float(np.nan_to_num(sizes(got - expected) / scale, nan=np.inf, posinf=np.inf).max())


def _both_ways(setup: Setup, inputs: jax.Array) -> jax.Array:
    q, k, v, grad = inputs.astype(setup.dtype)
    tokens = Tokens.plain(jnp.zeros((len(q), q.shape[2]), jnp.int32))
    output, pull = jax.vjp(lambda *qkv: attention.attend(setup, *qkv, tokens), q, k, v)
    return jnp.stack([output, *pull(grad)]).astype(jnp.float32)


def described(problem: Exception) -> str:
    """In one short line; a compiler's message can hold a whole program."""
    return f"{type(problem).__name__}: {' '.join(str(problem)[:1000].split())}"[:200]
