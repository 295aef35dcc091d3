"""A run's folder and its backup: naming them, claiming them, and finding the run finished."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from gpt2_jax import hosts
from gpt2_jax.errors import UserError, notice
from gpt2_jax.run import restoring, saving
from gpt2_jax.run.history import History
from gpt2_jax.storage import atomic, checkpoint, ownership
from gpt2_jax.storage.records import Record
from gpt2_jax.storage.run_folder import RunFolder


def named(config: ConfigDict, workdir: Any) -> tuple[RunFolder, RunFolder | None]:
    if not str(workdir):
        raise UserError("The workdir is empty. Name a folder for the run.")
    run = RunFolder(workdir)
    mirror = RunFolder(config.train.backup_dir) if config.train.backup_dir else None
    if mirror and mirror.path == run.path:
        raise UserError("train.backup_dir is the run folder itself. Name a second folder.")
    return run, mirror


@contextlib.contextmanager
def claimed(run: RunFolder, mirror: RunFolder | None) -> Iterator[None]:
    def claim() -> None:
        for folder in filter(None, (run, mirror)):
            stack.enter_context(ownership.locked(folder))
            ownership.check_free(folder)
            with atomic.writing(folder.path):
                folder.sweep()
        if mirror:
            ownership.pair(run, mirror)

    with contextlib.ExitStack() as stack:
        hosts.on_leader(claim)
        try:
            yield
        except UserError:
            if hosts.is_leader():
                with contextlib.suppress(OSError):  # a failed save may have filled the disk
                    run.sweep()
            raise


def earlier_record(run: RunFolder, mirror: RunFolder | None) -> Record | None:
    """The record of the run to resume, or None if none has reached a save."""
    both = list(filter(None, (run, mirror)))
    if any(folder.steps() for folder in both):
        return run.record()
    if any(folder.has_saved() for folder in both):
        raise restoring.nothing_left(run, mirror, [])
    return None


def restart(run: RunFolder, mirror: RunFolder | None) -> None:
    """Sets the checkpoints and logs aside, in the backup too. All hosts call it, in `claimed`."""

    def set_aside() -> None:
        for folder in filter(None, (mirror, run)):
            with atomic.writing(folder.path):
                if place := folder.begin_anew():
                    notice(f"Starting anew. What {folder.path} held is now in {place}.")

    hosts.on_leader(set_aside)


def is_finished(config: ConfigDict, run: RunFolder, mirror: RunFolder | None) -> bool:
    step, _ = restoring.newest_whole(run, mirror, checkpoint.verify, least=config.train.steps)
    if step and hosts.is_leader():
        History(run, step).close()
        saver = saving.Saver(run, mirror, config.train.keep_checkpoints)
        saver.back_up()  # the last one may have been cut off
        saver.close()
        notice(
            f"The run in {run.path} is finished, at step {step}. To continue it, raise "
            "train.steps or train.epochs."
        )
    return bool(step)
