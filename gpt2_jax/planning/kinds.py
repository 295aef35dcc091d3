"""Every `task.kind`: its data, its objective, and what suits it. A new one is an entry here."""

from collections.abc import Callable
from typing import NamedTuple

from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.config.keys import Config, TrainConfig
from gpt2_jax.data.dataset import Dataset, open_dataset
from gpt2_jax.data.labelled.opening import assumed_task, open_labelled
from gpt2_jax.data.labelled.splits import Labelled
from gpt2_jax.data.preferences.opening import open_pairs
from gpt2_jax.evaluation import labelling, reference
from gpt2_jax.model.config import ComputeConfig
from gpt2_jax.model.tensors import Weights
from gpt2_jax.tasks.batches import Layout
from gpt2_jax.tasks.next_token import Language
from gpt2_jax.tasks.objective import Objective
from gpt2_jax.tasks.prefer import Prefer
from gpt2_jax.tasks.table import objective_for
from gpt2_jax.tokenizer import Tokenizer
from gpt2_jax.weights.source import Source


class Aims(NamedTuple):
    """What `auto` aims at."""

    optimizer: str  # if its state fits; otherwise Adafactor
    most_epochs: int
    least_updates: int  # the batch shrinks until there are as many
    rate_factor: float  # on the optimizer's default rate, at 124M's width
    held_out: float = 0.05
    validating: float = 0.1  # the time for it, beside training's


class Preparation(NamedTuple):
    """What a kind is given at every start of a run, before any validation or update."""

    config: Config  # resolved
    setup: ComputeConfig  # for inference
    layout: Layout
    dataset: Dataset
    run: RunFolder
    first_weights: Callable[[], Weights]  # a resumed run must load them again


# From the weights, some text and a remark on it.
Show = Callable[[ComputeConfig, Layout, Weights, Source, Dataset, TrainConfig], tuple[str, str]]


class Kind(NamedTuple):
    # Is given the starting model, for its task and template.
    open: Callable[[Config, Tokenizer, Source | None], Dataset]
    objective: Callable[[Config, Dataset | None], Objective]  # a plan may have no data
    aims: Aims
    metric: str = "loss"  # picks the best checkpoint; of any other, more is better
    prepare: Callable[[Preparation], Dataset] | None = None  # for labels that need the model
    show: Show | None = None  # in place of a sample


def _open_text(config: Config, tokenizer: Tokenizer, _: Source | None) -> Dataset:
    return open_dataset(config.data, tokenizer)


def _head(config: Config, dataset: Dataset | None) -> Objective:
    split = dataset.train if dataset and isinstance(dataset.train, Labelled) else None
    task, balanced = split.task if split else assumed_task(config), config.task.class_weights
    return objective_for(task, split, config.task.lm_weight, balanced == "balanced")


def _show_labels(
    setup: ComputeConfig,
    layout: Layout,
    weights: Weights,
    source: Source,
    dataset: Dataset,
    _: TrainConfig,
) -> tuple[str, str]:
    split = dataset.validation or dataset.train
    assert isinstance(split, Labelled)
    remark = "held-out rows" if dataset.validation else "training rows"
    return labelling.shown(setup, layout, weights, split), remark


def _with_head(metric: str, most_epochs: int) -> Kind:
    # A new head needs some hundred updates, and a metric needs more rows than a loss does.
    aims = Aims("adamw", most_epochs, 200, 1.0, held_out=0.1, validating=0.2)
    return Kind(open_labelled, _head, aims, metric, show=_show_labels)


def _open_pairs(config: Config, tokenizer: Tokenizer, start: Source | None) -> Dataset:
    return open_pairs(config.data, tokenizer, start.template if start else None)


KINDS = {
    "language": Kind(_open_text, lambda *_: Language(), Aims("adafactor", 3, 50, 1.0)),
    "classify": _with_head("accuracy", most_epochs=4),
    "multilabel": _with_head("macro_f1", most_epochs=8),
    "regress": _with_head("pearson", most_epochs=4),
    "tag": _with_head("span_f1", most_epochs=5),
    "choose": _with_head("hits_at_1", most_epochs=3),
    "prefer": Kind(
        _open_pairs,
        lambda config, _: Prefer(config.task.beta, config.task.lm_weight),
        # Longer or faster, DPO drives both answers' probabilities down.
        Aims("adafactor", 1, 100, 0.1, held_out=0.1, validating=0.2),
        prepare=lambda given: reference.scored(*given),
    ),
}


def of(config: Config) -> Kind:
    return KINDS[config.task.kind]
