"""Gives each update its learning rate."""

import dataclasses
from types import ModuleType

import numpy as np
from jax.typing import ArrayLike

FINAL_RATE = 0.1  # of the peak, where the cosine ends


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A schedule warms the learning rate up and then decays it.

    The trainer computes it on the host, so another rate or length compiles nothing.
    """

    learning_rate: float
    schedule: str = "constant"
    warmup_steps: int = 0
    decay_steps: int = 0

    def rate(self, step: int) -> float:
        """Returns the learning rate of the update `step`, counted from 1."""
        return float(self.rate_with(np, step))

    def rate_with(self, xp: ModuleType, step: ArrayLike) -> np.ndarray:
        """Returns the learning rate of the update `step`, computed with `xp`: NumPy or JAX's."""
        step, span = xp.asarray(step), max(self.decay_steps - self.warmup_steps, 1)
        gone = xp.minimum(1, (step - 1 - self.warmup_steps) / span)
        share = {
            "constant": 1.0,
            "cosine": FINAL_RATE + (1 - FINAL_RATE) * ((1 + xp.cos(xp.pi * gone)) / 2),
            "linear": 1 - gone,
        }[self.schedule]
        warm = self.learning_rate * step / max(self.warmup_steps, 1)
        return xp.where(step <= self.warmup_steps, warm, self.learning_rate * share)
