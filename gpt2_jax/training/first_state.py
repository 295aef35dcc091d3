"""The state that the loop starts from, and the record that goes with it."""

import functools
from collections.abc import Callable

from gpt2_jax import hosts
from gpt2_jax.checkpoint import atomic, records, run_folder
from gpt2_jax.checkpoint.records import Record
from gpt2_jax.config.keys import Config
from gpt2_jax.errors import notice
from gpt2_jax.planning import starting_point
from gpt2_jax.step.state import State, first_state
from gpt2_jax.training import folders, restoring, standing
from gpt2_jax.training import record as record_lib
from gpt2_jax.training.job import Job
from gpt2_jax.training.record import Identity
from gpt2_jax.weights import fingerprint, placement


def begun(job: Job, asked: Config, restart: bool) -> State:
    """Loads the first weights, and only then touches the run folder."""
    recipe, noted = job.plan.recipe, list[str]()
    source = fingerprint.noting(job.source, noted.append)
    state = first_state(recipe, placement.place(source, recipe.setup.mesh, recipe.weights))
    identity = Identity.new(noted[0], starting_point.mark(placement.reader(state.weights)))
    if restart:
        folders.restart(job.run, job.mirror)

    def write() -> None:
        for folder in filter(None, (job.run, job.mirror)):
            with atomic.writing(folder.path):  # an earlier start got no further than its step 0
                folder.remove(0)
                if 0 in folder.steps():
                    folder.set_aside(0)
        _write(job, _record(job, asked, identity))
        with atomic.writing(job.run.path):
            run_folder.write_tokenizer(job.run.path, job.source.tokenizer())

    hosts.on_leader(write)
    return state


def resumed(
    job: Job, asked: Config, record: Record, changes: bool
) -> tuple[State, Callable[[], None] | None]:
    """The newest whole state. With `changes`, also a function that records them once used."""
    load = functools.partial(restoring.load_state, job.plan.recipe, source=job.source)
    step, state = restoring.newest_whole(job.run, job.mirror, load, least=1)
    if state and (steps := standing.to_rescore(job)):  # known only now, with the backup fetched
        del state  # the devices may have no room for other weights beside it
        standing.rescore(job, steps)
        step, state = restoring.newest_whole(job.run, job.mirror, load, least=1)
    if state is None:
        raise restoring.nothing_left(job.run, job.mirror, [])
    if hosts.is_leader():
        notice(f"Resuming from step {step}.")
    new = _record(job, asked, Identity.of(record))

    def write() -> None:
        hosts.on_leader(lambda: _write(job, new))

    if changes:
        return state, write
    write()
    return state, None


def _record(job: Job, asked: Config, identity: Identity) -> Record:
    return record_lib.build(
        identity, asked, job.config, job.source, job.dataset, job.plan, job.validation_mark
    )


def _write(job: Job, record: Record) -> None:
    with atomic.writing(job.run.path):
        records.write(job.run.path / run_folder.RECORD, record)
