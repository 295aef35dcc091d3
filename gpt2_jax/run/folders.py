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
