"""Starts or resumes a run: every check, then the weights, then the loop."""

import dataclasses
import functools
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from ml_collections import ConfigDict

from gpt2_jax import config as config_lib
from gpt2_jax import hosts, runtime
from gpt2_jax.data import preview
from gpt2_jax.data.dataset import Dataset, check_paths, open_dataset
from gpt2_jax.errors import DoesNotFit, notice
from gpt2_jax.model.shape import Shape
from gpt2_jax.planning import advice, candidates, fit, starting_point, targets
from gpt2_jax.planning.plans import Plan, make_plan
from gpt2_jax.run import continuity, folders, restoring, saving, signals
from gpt2_jax.run.callbacks import Callback, MakeModel
from gpt2_jax.run.continuity import Record
from gpt2_jax.run.history import Row
from gpt2_jax.run.job import Job
from gpt2_jax.run.loop import Loop
from gpt2_jax.step.state import State, first_state
from gpt2_jax.storage import records, run_folder
from gpt2_jax.storage.cache import cache_folder
from gpt2_jax.storage.run_folder import RunFolder
from gpt2_jax.weights import placement
from gpt2_jax.weights.formats import native
from gpt2_jax.weights.source import Source


def train(
    config: ConfigDict,
    workdir: Any,
    allow_changes: bool = False,
    on_update: Callable[[Row], Any] | None = None,
    abort: signals.Abort | None = None,
    *,
    restart: bool = False,
    data: object = None,
    validation: object = None,
    callbacks: Sequence[Callback] = (),
    make_model: MakeModel | None = None,
) -> Source:
    """Returns the run as a Source, and leaves nothing on the devices."""
    began, asked = time.monotonic(), config_lib.checked(config)
    check_paths(asked.data)
    hosts.join()
    runtime.start(cache_folder("programs"))
    run, mirror = folders.named(asked, workdir)
    with folders.claimed(run, mirror), runtime.memory_advice(advice.WHEN_OUT_OF_MEMORY):
        record = run.record() if run.exists() and restoring.newest_step(run, mirror) else None
        # A new run is planned before anything is downloaded; a finished one needs no plan.
        plan = None if record else _planned(asked, starting_point.expected_shape(asked), None)
        source, dataset, config = _settled(asked, run, record, allow_changes)
        if not (record and folders.is_finished(config, run, mirror)):
            if plan is None or plan.recipe.setup.shape != source.shape:
                plan = _planned(asked, source.shape, record)
            config = config_lib.changed(config, candidates.choices(plan.recipe))
            job = Job(config, run, mirror, source.tokenizer(), dataset, plan)
            hosts.on_leader(functools.partial(_announce, job))
            Loop(job, _first_state(job, source, asked, record), began, on_update, abort).run()
    return native.read(str(run.path))


def _planned(asked: ConfigDict, shape: Shape, record: Record | None) -> Plan:
    target = targets.present()
    config = continuity.with_optimizer_settings(asked, record)
    candidates.candidates(config, shape, target)  # refuses a bad mesh or length before the notice
    if hosts.is_leader():
        notice("Planning and compiling; a first time can take a few minutes.")
    earlier = continuity.earlier_choices(asked, record, target.name) if record else {}
    plan = make_plan(config_lib.changed(config, earlier), shape, target)
    if earlier and not plan.fits:
        plan = make_plan(config, shape, target)
    if not plan.fits:
        raise DoesNotFit(fit.verdict(fit.report(asked, plan)))
    return plan


def _settled(
    asked: ConfigDict, run: RunFolder, record: Record | None, allow_changes: bool
) -> tuple[Source, Dataset, ConfigDict]:
    """The model, the data, and the config with its length and optimizer settings filled in."""
    if record:
        continuity.check_model(asked, run, record)
    source = _run_source(asked, run, record) if record else starting_point.source(asked)
    dataset = open_dataset(asked.data, source.tokenizer())
    config = continuity.with_optimizer_settings(asked, record)
    config.train.steps = continuity.length(asked, dataset)
    config.optimizer.decay_steps = config.optimizer.decay_steps or config.train.steps
    if record:
        continuity.check_changes(config, dataset, run, record, allow_changes)
    return (
        dataclasses.replace(source, template=dataset.template or source.template),
        dataset,
        config,
    )


def _run_source(asked: ConfigDict, run: RunFolder, record: Record) -> Source:
    """The run's own tokenizer. Its first weights are needed only if no checkpoint is whole."""
    tokenizer, shape = (
        run_folder.read_tokenizer(run.path, record["tokenizer"]),
        Shape.from_record(record["shape"]),
    )
    source = placement.random_source(shape, tokenizer, asked.train.seed)
    if asked.model.source:
        source = dataclasses.replace(source, open=lambda: starting_point.source(asked).open())
    return dataclasses.replace(source, template=record["template"])


def _announce(job: Job) -> None:
    train, split, recipe = job.config.train, job.dataset.train, job.plan.recipe
    passes = train.steps * train.batch_size / split.sequences
    notice(fit.summary(fit.report(job.config, job.plan)))
    notice(
        f"Data:       {split.tokens:,} tokens; {train.steps:,} updates are "
        f"{passes:.3g} passes over them"
    )
    if split.sequences < train.batch_size or (split.tokens <= recipe.seq_len and not split.masked):
        notice("The corpus is shorter than one batch, so it repeats within each batch.")
    if extra := runtime.unused_accelerator():
        notice(
            "Warning: this machine has an accelerator, but JAX is using the CPU. Install the "
            f"`{extra}` extra, and leave JAX_PLATFORMS unset."
        )
    left = train.steps - restoring.newest_step(job.run, job.mirror)
    every = [train.save_every, train.eval_every * job.validates] if train.save_every else []
    saves = (
        len(job.run.steps())
        + 1
        + sum(max(left - 1, 0) // interval for interval in every if interval)
    )
    copies = min(saves, train.keep_checkpoints + 1 + job.validates)  # one is being written
    saving.check_room(job.run, recipe, copies, "lower train.keep_checkpoints")
    if job.mirror:
        saving.check_room(job.mirror, recipe, min(saves, 2), "choose another train.backup_dir")


def _first_state(job: Job, source: Source, asked: ConfigDict, record: Record | None) -> State:
    """Loads the state, and only then writes the run's record."""
    recipe, run = job.plan.recipe, job.run
    step, state = restoring.newest_whole(
        run, job.mirror, functools.partial(restoring.load_state, recipe)
    )
    if step and hosts.is_leader():
        notice(f"Resuming from step {step}.")
    if not step:
        state = first_state(recipe, placement.place(source, recipe.setup.mesh, recipe.weights))
    new = native.describe(source) | {
        "id": record["id"] if record else uuid.uuid4().hex,
        "origin": record["origin"]
        if record and step
        else starting_point.mark(placement.reader(state.weights)),
        "corpus": job.dataset.fingerprint,
        "validation": job.validation_mark,
        "devices": job.plan.target.name,
        "asked": config_lib.flatten(asked),
        "resolved": config_lib.flatten(job.config)
        | {f"mesh.{axis}": size for axis, size in recipe.setup.mesh.shape.items()},
    }

    def write() -> None:
        records.write(run.path / run_folder.RECORD, new)
        if not record:
            run_folder.write_tokenizer(run.path, job.tokenizer)

    hosts.on_leader(write)
    return state


def describe_dataset(config: ConfigDict, workdir: Any, step: int | None) -> str:
    """What `--check_dataset` prints. Loads no weights and changes no run."""
    run, mirror = folders.named(config, workdir)
    check_paths(config.data)
    begun = [folder for folder in (run, mirror) if folder and folder.exists() and folder.steps()]
    record = begun[0].record() if begun else None
    source, dataset, config = _settled(config, begun[0] if begun else run, record, True)
    step, train = step or restoring.newest_step(run, mirror) + 1, config.train
    return preview.describe(
        dataset, source.tokenizer(), step, train.batch_size, train.seed, train.steps
    )
