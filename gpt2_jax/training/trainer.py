"""Starts or resumes a run: every check, then the weights, then the loop."""

import contextlib
import dataclasses
import functools
import gc
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence

from gpt2_jax import config as config_lib
from gpt2_jax import hosts, runtime
from gpt2_jax.checkpoint.cache import cache_folder
from gpt2_jax.checkpoint.records import Record
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.config import checks as config_checks
from gpt2_jax.config.keys import Config
from gpt2_jax.data import memory
from gpt2_jax.data.dataset import check_paths
from gpt2_jax.errors import UserError
from gpt2_jax.model.tensors import Weights
from gpt2_jax.planning import advice, auto, candidates, disk, targets
from gpt2_jax.planning.plans import Plan
from gpt2_jax.training import (
    continuity,
    first_state,
    folders,
    messages,
    restoring,
    settings,
    settling,
    signals,
    standing,
)
from gpt2_jax.training.callbacks import Callback, Hooks, MakeModel
from gpt2_jax.training.history import Row
from gpt2_jax.training.job import Job, validation_mark
from gpt2_jax.training.loop import Loop
from gpt2_jax.weights import placement
from gpt2_jax.weights.formats import native
from gpt2_jax.weights.source import Source

_MOST_TRIES = 5  # at the first update


def train(
    config: Config,
    workdir: str | os.PathLike[str] | None,
    allow_changes: bool = False,
    on_update: Callable[[Row], object] | None = None,
    abort: signals.Abort | None = None,
    *,
    restart: bool = False,
    data: object = None,
    validation: object = None,
    callbacks: Sequence[Callback] = (),
    make_model: MakeModel | None = None,
) -> Source:
    """Trains or resumes, and leaves nothing on the devices.

    Args:
        config: The settings; keys that it leaves unset are chosen.
        workdir: The run folder. By default it is named after the model and the data.
        allow_changes: Resumes although the data or the mathematics differs.
        on_update: Is given each update's row of `metrics.jsonl`.
        abort: Ends the process, for a second signal or a hang. Only a command gives one.
        restart: Sets the run's checkpoints aside and begins anew.
        data: Paths or data in memory, in place of `data.train`.
        validation: The same, in place of `data.validation`.
        callbacks: Each is given an `Event` at every validation.
        make_model: Makes `Event.model`.

    Returns:
        The run, as a model to load.
    """
    began, asked = time.monotonic(), config_lib.checked(config)
    for key, value in (("train", data), ("validation", validation)):
        if value is not None:
            path = config_checks.expanded(key, memory.stored(value, asked.data))
            asked = asked.changed({f"data.{key}": path})
    check_paths(asked.data)
    hosts.join()
    runtime.start(cache_folder("programs"))
    run, mirror = folders.named(asked, settings.folder_of(asked) if workdir is None else workdir)
    with (
        _forgetting_locals(),
        folders.claimed(run, mirror, restart),
        runtime.memory_advice(advice.WHEN_OUT_OF_MEMORY),
    ):
        record = None if restart else hosts.together(lambda: _earlier_record(run, mirror))
        done = restoring.newest_step(run, mirror) if record else 0
        target = dataclasses.replace(targets.present(), disk=disk.found(run, mirror, done, restart))
        if not record:
            settling.refuse_misfit(asked, target)
        settled = settling.settle(asked, target, run, record, allow_changes)
        _check_validates(settled, bool(callbacks))
        if not (record and _is_finished(settled, run, mirror)):
            job = planned_job(
                settled, settling.planned(asked, settled, target, record), run, mirror
            )
            hosts.on_leader(lambda: messages.announce(job, asked, done))
            start = _Start(asked, record, restart, settled.changes, began, abort)
            _run_what_fits(job, start, on_update, callbacks, make_model)
    return native.read(str(run.path), asked.model.base)


@dataclasses.dataclass
class _Start:
    """What every try at a run's first update begins from."""

    asked: Config
    record: Record | None  # of the run to resume
    restart: bool  # whether earlier checkpoints are still to be set aside
    changes: bool  # whether a resumed run's mathematics changes
    began: float
    abort: signals.Abort | None


def _run_what_fits(
    job: Job,
    start: _Start,
    on_update: Callable[[Row], object] | None,
    callbacks: Sequence[Callback],
    make_model: MakeModel | None,
) -> None:
    """Runs the job, with ever leaner settings while the memory runs out before an update ends."""
    has_updated = False

    def updated(row: Row) -> object:
        nonlocal has_updated
        has_updated = True
        return on_update(row) if on_update else None

    for tries_left in reversed(range(_MOST_TRIES)):
        try:
            _run(job, start, Hooks(updated, callbacks, make_model))
            return
        except (MemoryError, RuntimeError, ValueError) as error:
            if has_updated or not tries_left or not runtime.is_out_of_memory(error):
                raise
        gc.collect()  # the error's frames may hold arrays
        config, plan = settling.leaner(start.asked, job.config, job.plan, last=tries_left == 1)
        job = dataclasses.replace(job, config=config, plan=plan)


def _run(job: Job, start: _Start, hooks: Hooks) -> None:
    """Loads the state, and runs the loop."""
    if record := start.record:
        job = job.prepared(functools.partial(_loaded_again, job, record))
        state, record_changes = first_state.resumed(job, start.asked, record, start.changes)
    else:
        state, record_changes = first_state.begun(job, start.asked, start.restart), None
        start.restart = False
        job = job.prepared(state.weights.copy)
    loop = Loop(job, state, start.began, hooks, start.abort, record_changes)
    del state  # the loop owns it
    loop.run()


def _loaded_again(job: Job, record: Record) -> Weights:
    """The weights that a resumed run began with."""
    source, recipe = job.source, job.plan.recipe
    if not source.base:
        source = continuity.first_model(job.config, job.run, record)
    return placement.place(source, recipe.setup.mesh, recipe.weights)


@contextlib.contextmanager
def _forgetting_locals() -> Iterator[None]:
    """A notebook keeps the last exception. Its frames must not keep arrays on the devices."""
    try:
        yield
    except (KeyboardInterrupt, UserError) as error:
        link: BaseException | None = error
        while link:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise


def _earlier_record(run: RunFolder, mirror: RunFolder | None) -> Record | None:
    """A run that has saved nothing but its start has not begun, so anything may still change."""
    record = folders.earlier_record(run, mirror)
    return record if any(folder.has_saved() for folder in filter(None, (run, mirror))) else None


def _check_validates(settled: settling.Settled, has_callbacks: bool) -> None:
    train = settled.config.train
    if (train.patience or has_callbacks) and not (train.eval_every and settled.dataset.validation):
        what = "train.patience counts" if train.patience else "callbacks are called at"
        raise UserError(
            f"This run has no validation, but {what} validations. Set train.eval_every above 0, "
            "and give data.validation or enough data to hold out a part."
        )


def _is_finished(settled: settling.Settled, run: RunFolder, mirror: RunFolder | None) -> bool:
    config, step = settled.config, max(run.steps(), default=0)
    if config.train.patience and step == restoring.newest_step(run, mirror) < config.train.steps:
        mark = validation_mark(config, settled.dataset)
        if standing.stored(run, mark, step).is_past(config.train.patience):
            config = config.changed({"train.steps": step})
            return folders.is_finished(config, run, mirror, f"raise {messages.PATIENCE}")
    return folders.is_finished(config, run, mirror)


def planned_job(
    settled: settling.Settled, plan: Plan, run: RunFolder, mirror: RunFolder | None
) -> Job:
    source, dataset = settled.source, settled.dataset
    config = settled.config.changed(candidates.choices(plan.recipe))
    seconds = auto.update_seconds(config, source.shape, plan.target, dataset)
    return Job(config, run, mirror, source, dataset, plan, seconds)
