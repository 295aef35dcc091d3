"""From what the user asks, and what a run has recorded, to its model, data, config and plan."""

import dataclasses
import functools
from typing import NamedTuple

import jax

from gpt2_jax import hosts
from gpt2_jax.checkpoint import run_folder
from gpt2_jax.checkpoint.records import Record
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.config.keys import Config
from gpt2_jax.data.dataset import Dataset
from gpt2_jax.errors import DoesNotFit, notice
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.planning import adapters, advice, auto, candidates, fit, sizing, starting_point
from gpt2_jax.planning.plans import Plan, make_plan
from gpt2_jax.planning.targets import Target
from gpt2_jax.planning.workload import Workload
from gpt2_jax.training import continuity
from gpt2_jax.training.record import task_of
from gpt2_jax.weights import placement
from gpt2_jax.weights.source import Source
from gpt2_jax.weights.task import Task

_SHORT_ROW = 128


class Settled(NamedTuple):
    source: Source
    dataset: Dataset
    config: Config  # with all filled in but what the plan chooses
    changes: bool  # whether a resumed run's mathematics changes


def settle(
    asked: Config, target: Target, run: RunFolder, record: Record | None, allow_changes: bool
) -> Settled:
    """Reads the tokenizer and the data, and loads no weight onto a device."""
    if record:
        continuity.check_model(asked, run, record)
        config = continuity.with_recorded_choices(asked, record, record["devices"] == target.name)
        source = _run_source(asked, run, record)
        dataset = auto.opened(config, source.shape, target, source.tokenizer(), source)
    else:
        config, source = asked, starting_point.source(asked)
        source = dataclasses.replace(source, tokenizer=functools.cache(source.tokenizer))
        dataset = auto.opened(config, source.shape, target, source.tokenizer(), source)
        source = _with_head(source, dataset.task, config.train.seed)
    config = auto.completed(config, source.shape, target, dataset)
    if record:
        config = config.changed({"train.steps": continuity.length(asked, config, dataset, record)})
    config = continuity.with_optimizer_settings(config, record)
    if not dataset.train.examples:  # full rows have nothing to pack
        config = config.changed({"data.packing": False})
    changes = bool(
        record and continuity.check_changes(asked, config, dataset, run, record, allow_changes)
    )
    return Settled(dataset.teaching(source), dataset, config, changes)


def _with_head(start: Source, task: Task | None, seed: int) -> Source:
    if (own := start.task) and not task:
        notice(
            f"The head of {start.name} is left out. To train it further, set task.kind={own.kind}."
        )
    elif own and task and not own.has_head_of(task):
        notice(
            f"The head of {start.name} is for another task or other labels, so it gets a new one."
        )
    return starting_point.with_task(start, task, seed)


def _run_source(asked: Config, run: RunFolder, record: Record) -> Source:
    """The run's own shape and tokenizer. The weights come from its checkpoints, and its base."""
    tokenizer = run_folder.read_tokenizer(run.path, record["tokenizer"])
    source = placement.random_source(
        ModelConfig.from_record(record["shape"]), tokenizer, asked.train.seed
    )
    source = dataclasses.replace(
        source, name=str(run.path), template=record["template"], task=task_of(record)
    )
    return adapters.resumed(source, asked, record)


def refuse_misfit(asked: Config, target: Target) -> None:
    """Before any download or tokenizing, where the config says enough to know."""
    shape = starting_point.expected_shape(asked)
    # The data may turn out to be one update of short examples, which are packed into short rows.
    least = asked.filled({"data.seq_len": min(shape.n_ctx, _SHORT_ROW), "train.batch_size": 1})
    least = least.changed({"train.steps": least.train.steps or 1})
    least = auto.completed(least, shape, target, None)
    candidates.candidates(least, shape, target)  # refuses a bad mesh or length
    rows = min(least.data.seq_len, _SHORT_ROW) if least.data.packing else least.data.seq_len
    plan = make_plan(least.changed({"data.seq_len": rows}), shape, target, 0)
    if not plan.fits:
        config = auto.completed(asked, shape, target, None)  # the advice is for any data
        _checked(config, make_plan(config, shape, target, tries=0 if plan.fits_memory else 1))


def planned(asked: Config, settled: Settled, target: Target, record: Record | None) -> Plan:
    config, shape = settled.config, settled.source.shape
    workload = Workload.of(config, settled.dataset, settled.source.tokenizer())
    candidates.candidates(config, shape, target, workload)  # refuses mistakes before the notice
    if hosts.is_leader():
        notice("Planning and compiling; a first time can take a few minutes.")
    earlier = continuity.earlier_choices(asked, record, target.name) if record else {}
    plan = make_plan(config.changed(earlier), shape, target, workload=workload)
    if earlier and not plan.fits_memory:
        plan = make_plan(config, shape, target, workload=workload)
    return _checked(config, plan)


def leaner(asked: Config, config: Config, failed: Plan, last: bool) -> tuple[Config, Plan]:
    """Returns the next settings and their plan, after `failed` ran out of memory on the devices.

    Raises:
        DoesNotFit: the user's own settings leave nothing leaner, or there are several hosts.
    """
    choices = sizing.leaner(asked, config, failed, last)
    if choices is None:
        raise DoesNotFit(f"The memory ran out. {advice.WHEN_OUT_OF_MEMORY}")
    flags = " ".join(f"--config.{key}={x}" for key, x in choices.items() if config[key] != x)
    # The other hosts may still wait inside the update, where no agreement can reach them.
    if jax.process_count() > 1:
        raise DoesNotFit(f"The memory ran out. Start every host again with:\n  {flags}")
    notice(f"The memory ran out before the first update ended. Trying again with:\n  {flags}")
    config, shape = config.changed(choices), failed.recipe.setup.shape
    return config, _checked(config, make_plan(config, shape, failed.target, 1, failed.workload))


def _checked(config: Config, plan: Plan) -> Plan:
    if not plan.fits:
        raise DoesNotFit(fit.verdict(fit.report(config, plan)))
    return plan
