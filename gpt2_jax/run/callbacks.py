"""What a program's callbacks are given at each validation."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from gpt2_jax.errors import UserError
from gpt2_jax.model.gpt2 import Weights
from gpt2_jax.weights.source import Source

# Wraps the weights in training, without a copy, in the model object of the layer above.
MakeModel = Callable[[Source, Weights], Any]


class Event:
    """One validation of a run.

    Attributes:
        step: the number of finished updates.
        metrics: this step's row of `metrics.jsonl`, with what callbacks have logged so far.
    """

    def __init__(self, step: int, metrics: Mapping[str, Any], model: Callable[[], Any]) -> None:
        self.step, self.metrics = step, dict(metrics)
        self.logged: dict[str, float | None] = {}
        self.stopped = False
        self._reserved = {*metrics, "val_loss", "start_val_loss"}
        self._model: Callable[[], Any] | None = model

    @property
    def model(self) -> Any:
        """The model at this step. It shares training's weights, so it lasts only for the call."""
        if self._model is None:
            raise UserError(
                "event.model lasts only while the callback runs, since the next update replaces "
                "its weights. To keep it, call event.model.save(...) inside the callback."
            )
        return self._model()

    def log(self, **values: float) -> None:
        """Adds numbers to this step's row of `metrics.jsonl`, and to TensorBoard."""
        for name, value in values.items():
            if name in self._reserved:
                raise UserError(f"The run logs {name} itself. Give your metric another name.")
            self.logged[name] = self.metrics[name] = _number(name, value)

    def stop(self) -> None:
        """Saves the run and ends it after this validation. It can be resumed."""
        self.stopped = True

    def close(self) -> None:
        self._model = None


Callback = Callable[[Event], object]


def _number(name: str, value: Any) -> float | None:
    """JSON has no NaN, so that is null, as a skipped update's loss is."""
    if getattr(value, "shape", None) == ():  # NumPy's, JAX's or PyTorch's scalar
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise UserError(f"event.log takes numbers, but {name} is a {type(value).__name__}.")
    return float(value) if abs(value) < 1e308 and math.isfinite(value) else None
