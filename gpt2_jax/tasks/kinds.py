"""Defines what training needs of a task, and finds the task that a name stands for."""

import abc
import importlib
from typing import NamedTuple

from gpt2_jax.config.keys import Config
from gpt2_jax.config.tasks import TASKS
from gpt2_jax.data.dataset import Dataset
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.tasks.objective import Objective
from gpt2_jax.tokenizer import Tokenizer
from gpt2_jax.weights.source import Source


class Aims(NamedTuple):
    """Holds what `auto` aims at when it chooses the keys that are unset."""

    optimizer: str  # if its state fits; otherwise Adafactor
    most_epochs: int
    least_updates: int  # the batch shrinks until there are as many
    rate_factor: float  # on the optimizer's default rate, at 124M's width
    held_out: float = 0.05
    validating: float = 0.1  # the time for it, beside training's


class Kind(abc.ABC):
    """A task's module holds one of these as `KIND`."""

    aims: Aims
    metric = "loss"  # picks the best checkpoint; of any other, more is better
    needs_reference = False  # whether its loss needs the starting model's scores

    @abc.abstractmethod
    def open(self, config: Config, tokenizer: Tokenizer, start: Source | None) -> Dataset:
        """Opens a run's data. The task and the template of the model `start` may count."""

    @abc.abstractmethod
    def objective(self, config: Config, dataset: Dataset | None) -> Objective:
        """Returns the loss to compile a step for. A plan may have no data."""

    def shaped(self, config: Config, shape: ModelConfig) -> ModelConfig:
        """Returns the shape with the task's head, as far as that is known without the data."""
        return shape


def named(name: str) -> Kind:
    """Returns the task with a name from the table `TASKS`."""
    assert name in TASKS, name
    return importlib.import_module(f"gpt2_jax.tasks.{name}").KIND


def of(config: Config) -> Kind:
    """Returns a run's task."""
    return named(config.task.kind)
