"""The four optimizers. Each updates one tensor of one layer, so statistics never mix layers."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

Slots = dict[str, jax.Array]  # one tensor's statistics, under the names that checkpoints use

# docs/training.md has the trials behind the rates.
DEFAULTS = {
    "adafactor": {"learning_rate": 1e-4, "momentum": 0.0, "beta2": 1.0, "epsilon": 1e-30},
    "sm3": {"learning_rate": 3e-4, "momentum": 0.0, "beta2": 1.0, "epsilon": 1e-8},
    "adamw": {"learning_rate": 1e-4, "momentum": 0.9, "beta2": 0.999, "epsilon": 1e-8},
    "sgd": {"learning_rate": 1e-3, "momentum": 0.0, "beta2": 1.0, "epsilon": 0.0},
}
SCRATCH_RATES = {"adafactor": 1e-3, "sm3": 1e-2, "adamw": 1e-3, "sgd": 0.1}
FINAL_RATE = 0.1  # of the peak, where the cosine ends

_SLOT_NAMES = {
    "count": "count",
    "v_row": "row_square",
    "v_col": "column_square",
    "v": "square",
    "nu": "square",
    "mu": "momentum",
    "ema": "momentum",
    "trace": "momentum",
    "row_cover": "row_cover",
    "column_cover": "column_cover",
}


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Lives on the host, so another rate or length compiles nothing."""

    learning_rate: float
    schedule: str = "constant"
    warmup_steps: int = 0
    decay_steps: int = 0

    def rate(self, step: int) -> float:
        """Of the update `step`, counted from 1."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        if self.schedule == "constant":
            return self.learning_rate
        gone = min(1, (step - 1 - self.warmup_steps) / max(self.decay_steps - self.warmup_steps, 1))
        cosine = (1 + math.cos(math.pi * gone)) / 2
        return self.learning_rate * (FINAL_RATE + (1 - FINAL_RATE) * cosine)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    name: str
    momentum: float = 0.0
    beta2: float = 1.0
    epsilon: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float = 0.0

    def empty_slots(self, dims: tuple[int, ...]) -> Slots:
        return _slots(self._chain().init(jnp.zeros(dims, jnp.float32)))

    def apply(
        self, weight: jax.Array, grad: jax.Array, slots: Slots, rate: jax.Array
    ) -> tuple[jax.Array, Slots]:
        """`weight` and `grad` are float32. Returns the new weight and statistics."""
        chain = self._chain()
        state = jax.tree.map_with_path(
            lambda path, unused: slots.get(_SLOT_NAMES[path[-1].name], unused), chain.init(weight)
        )
        direction, state = chain.update(grad, state, weight)
        if self.weight_decay:
            direction += self.weight_decay * weight
        return weight - rate * direction, _slots(state)

    def _chain(self) -> optax.GradientTransformation:
        beta2, epsilon = self.beta2, self.epsilon
        if self.name == "adamw":
            return optax.scale_by_adam(self.momentum, beta2, epsilon)
        if self.name == "sgd":
            return optax.trace(self.momentum) if self.momentum else optax.identity()
        scale = scale_by_sm3(beta2, epsilon) if self.name == "sm3" else _adafactor(beta2, epsilon)
        average = optax.ema(self.momentum, debias=False) if self.momentum else optax.identity()
        return optax.chain(scale, average)


def _slots(state: Any) -> Slots:
    # Adafactor fills the statistics that it does not use with an array of shape (1,).
    leaves = jax.tree.leaves_with_path(state)
    return {_SLOT_NAMES[path[-1].name]: leaf for path, leaf in leaves if leaf.shape != (1,)}


def _adafactor(beta2: float, epsilon: float) -> optax.GradientTransformation:
    """Without optax's scaling by the weight's size. `beta2` caps the paper's decay."""

    def decay(count: Any, exponent: float) -> jax.Array:
        return jnp.minimum(1 - (count + 1.0) ** -exponent, beta2)

    return optax.chain(
        optax.scale_by_factored_rms(epsilon=epsilon, decay_rate_fn=decay),
        optax.clip_by_block_rms(1.0),
    )


class SM3State(NamedTuple):
    row_cover: jax.Array
    column_cover: jax.Array | None  # None for a vector


def scale_by_sm3(beta2: float, epsilon: float) -> optax.GradientTransformation:
    """SM3-II (Anil et al., 2019). optax's keeps a full-size buffer even without momentum."""

    def init(weight: Any) -> SM3State:
        columns = jnp.zeros(weight.shape[1]) if weight.ndim == 2 else None
        return SM3State(jnp.zeros(weight.shape[0]), columns)

    def update(grad: Any, state: Any, weight: Any = None) -> tuple[jax.Array, SM3State]:
        cover = state.row_cover
        if grad.ndim == 2:
            cover = jnp.minimum(cover[:, None], state.column_cover)
        square = beta2 * cover + (1 if beta2 == 1 else 1 - beta2) * jnp.square(grad)
        state = SM3State(square.max(1), square.max(0)) if grad.ndim == 2 else SM3State(square, None)
        return jnp.where(square > 0, grad * jax.lax.rsqrt(square + epsilon), 0), state

    return optax.GradientTransformation(init, update)
