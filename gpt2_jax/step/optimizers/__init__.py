"""This package holds the optimizers, a file each.

Each has `DEFAULTS`, `SCRATCH_RATE` and `rule(settings, name, dims)`: an optax transformation of one
tensor of one layer, so that statistics never mix layers. docs/training.md has the rates' trials.
"""

import jax
import optax

from gpt2_jax.step.optimizers import adafactor, adamw, muon, sgd, sm3
from gpt2_jax.step.optimizers.base import Optimizer, Slots, Update
from gpt2_jax.step.schedule import Schedule

__all__ = ["DEFAULTS", "SCRATCH_RATES", "Optimizer", "Schedule", "Slots", "for_tensor"]

_MODULES = {"adafactor": adafactor, "sm3": sm3, "adamw": adamw, "sgd": sgd, "muon": muon}
DEFAULTS = {name: module.DEFAULTS for name, module in _MODULES.items()}
SCRATCH_RATES = {name: module.SCRATCH_RATE for name, module in _MODULES.items()}


def for_tensor(
    settings: Optimizer, name: str, dims: tuple[int, ...]
) -> optax.GradientTransformation:
    """Returns the optimizer's rule with weight decay. Its update, times the rate, is subtracted."""
    rule = _MODULES[settings.name].rule(settings, name, dims)

    def update(grad: jax.Array, slots: Slots, weight: jax.Array) -> Update:
        direction, slots = rule.update(grad, slots, weight)
        return direction + settings.weight_decay * weight, slots

    return optax.GradientTransformation(rule.init, update) if settings.weight_decay else rule
