"""From what the user asks, and what a run has recorded, to its model, data, config and plan."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

from ml_collections import ConfigDict

from gpt2_jax import config as config_lib
from gpt2_jax import hosts
from gpt2_jax.data.dataset import Dataset
from gpt2_jax.errors import DoesNotFit, UserError, notice
from gpt2_jax.model.shape import Shape
from gpt2_jax.planning import adapters, auto, candidates, fit, starting_point
from gpt2_jax.planning.plans import Plan, make_plan
from gpt2_jax.planning.targets import Target
from gpt2_jax.planning.workload import Workload
from gpt2_jax.run import continuity
from gpt2_jax.run.record import task_of
from gpt2_jax.storage import run_folder
from gpt2_jax.storage.records import Record
from gpt2_jax.storage.run_folder import RunFolder
from gpt2_jax.weights import placement
from gpt2_jax.weights.source import Source
from gpt2_jax.weights.task import Task

_SHORT_ROW = 128


class Settled(NamedTuple):
    source: Source
    dataset: Dataset
    config: ConfigDict  # with all filled in but what the plan chooses
    changes: bool  # whether a resumed run's mathematics changes


def settle(
    asked: ConfigDict, target: Target, run: RunFolder, record: Record | None, allow_changes: bool
) -> Settled:
    """Reads the tokenizer and the data, and loads no weight onto a device."""
    if record:
        continuity.check_model(asked, run, record)
        config = continuity.with_recorded_choices(asked, record, target.name)
        source = _run_source(asked, run, record)
        dataset = _run_dataset(config, source, target, record, allow_changes)
    else:
        config, source = asked, starting_point.source(asked)
        source = dataclasses.replace(source, tokenizer=functools.cache(source.tokenizer))
        dataset = auto.opened(config, source.shape, target, source.tokenizer(), source)
        source = _with_head(source, dataset.task, config.train.seed)
    config = auto.completed(config, source.shape, target, dataset)
    config = continuity.with_optimizer_settings(config, record)
    config.data.packing &= dataset.train.examples  # full rows have nothing to pack
    config.train.steps = auto.length(config, dataset.train.sequences)
    config.optimizer.decay_steps = config.optimizer.decay_steps or config.train.steps
    changes = bool(record and continuity.check_changes(config, dataset, run, record, allow_changes))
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


def _run_source(asked: ConfigDict, run: RunFolder, record: Record) -> Source:
    """The run's own shape and tokenizer. The weights come from its checkpoints, and its base."""
    tokenizer = run_folder.read_tokenizer(run.path, record["tokenizer"])
    source = placement.random_source(
        Shape.from_record(record["shape"]), tokenizer, asked.train.seed
    )
    source = dataclasses.replace(
        source, name=str(run.path), template=record["template"], task=task_of(record)
    )
    return adapters.resumed(source, asked, record)


def _run_dataset(
    config: ConfigDict, source: Source, target: Target, record: Record, allow_changes: bool
) -> Dataset:
    """Read as it was at the start. Other data has no such past, and gets the newest readers."""
    opened = functools.partial(
        auto.opened, config, source.shape, target, source.tokenizer(), source
    )
    with contextlib.suppress(*[UserError] * allow_changes):
        dataset = opened(reading=record["reading"])
        if dataset.fingerprint == record["corpus"] or not allow_changes:
            return dataset
    return opened()


def refuse_misfit(asked: ConfigDict, target: Target) -> None:
    """Before any download or tokenizing, where the config says enough to know."""
    shape = starting_point.expected_shape(asked)
    if not config_lib.is_automatic(asked):
        config = continuity.with_optimizer_settings(asked, None)
        candidates.candidates(config, shape, target)  # refuses a bad mesh or length
        # The data may turn out to be short examples, which are packed into short rows.
        rows = min(config.data.seq_len, _SHORT_ROW) if config.data.packing else config.data.seq_len
        if not make_plan(config_lib.changed(config, {"data.seq_len": rows}), shape, target, 0).fits:
            _checked(config, make_plan(config, shape, target, tries=1))


def planned(asked: ConfigDict, settled: Settled, target: Target, record: Record | None) -> Plan:
    config, shape = settled.config, settled.source.shape
    workload = Workload.of(config, settled.dataset, settled.source.tokenizer())
    candidates.candidates(config, shape, target, workload)  # refuses mistakes before the notice
    if hosts.is_leader():
        notice("Planning and compiling; a first time can take a few minutes.")
    earlier = continuity.earlier_choices(asked, record, target.name) if record else {}
    plan = make_plan(config_lib.changed(config, earlier), shape, target, workload=workload)
    if earlier and not plan.fits:
        plan = make_plan(config, shape, target, workload=workload)
    return _checked(config, plan)


def _checked(config: ConfigDict, plan: Plan) -> Plan:
    if not plan.fits:
        raise DoesNotFit(fit.verdict(fit.report(config, plan)))
    return plan
