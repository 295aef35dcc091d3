"""What every format's reader returns and every writer takes."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from gpt2_jax.model.shape import Shape
from gpt2_jax.tokenizer import Tokenizer
from gpt2_jax.weights.base import Base
from gpt2_jax.weights.task import Task

# Takes a name of `tensor_shapes` and returns that tensor in its stored dtype; kernels are
# [in, out]. Ask in the order of `tensor_shapes`: our own format holds one stack at a time.
ReadTensor = Callable[[str], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Training:
    """How gpt2_jax made a model, for its card."""

    base: str  # the Hub id or the last name of what it started from; empty if from scratch
    data: str  # its name, without the path
    step: int
    settings: dict[str, object]
    losses: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Source:
    """A model that has been found. No weight is downloaded or read before `open`.

    Derive one from another with `dataclasses.replace`, which keeps the facts that are added here.
    """

    name: str
    shape: Shape
    tokenizer: Callable[[], Tokenizer]
    open: Callable[[], AbstractContextManager[ReadTensor]]
    # The template of dialogues or of rows that the model was tuned with, if any.
    template: dict[str, str] | None = None
    # False if it came without one. `tokenizer` then assumes GPT-2's or refuses.
    has_tokenizer: Callable[[], bool] = lambda: True
    # Where its config.json is, whose ids count for a tokenizer from elsewhere too.
    folder: Path | None = None
    # Files and folders that it is read from besides `name`, which an export must not replace.
    inputs: tuple[Path, ...] = ()
    training: Callable[[], Training | None] = lambda: None
    # What its head was trained for, if it has one.
    task: Task | None = None
    # Where `shape` has adapters: the frozen model under them.
    base: Base | None = None
    # Where a run's adapters are merged into the weights: the same model with them apart.
    unmerged: "Source | None" = None
