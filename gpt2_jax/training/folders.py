"""A run's folder and its backup: naming them, claiming them, and finding the run finished."""

import contextlib
from collections.abc import Iterator

from etils import epath

from gpt2_jax import hosts
from gpt2_jax.checkpoint import atomic, checkpoint, files, layout, orbax_io, ownership
from gpt2_jax.checkpoint.records import Record
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.config.keys import Config
from gpt2_jax.errors import UserError, notice
from gpt2_jax.training import restoring, saving
from gpt2_jax.training.history import History


def named(config: Config, workdir: files.PathLike) -> tuple[RunFolder, RunFolder | None]:
    """The run folder and its backup, if any. Touches neither."""
    if not str(workdir):
        raise UserError("The workdir is empty. Name a folder for the run.")
    run = RunFolder(workdir)
    mirror = RunFolder(config.train.backup_dir) if config.train.backup_dir else None
    for folder in filter(None, (run, mirror)):
        files.check_mounted(folder.path)
        orbax_io.check_path(folder.path, saving=folder is run)
    if mirror and mirror.path == run.path:
        raise UserError("train.backup_dir is the run folder itself. Name a second folder.")
    for inner, outer in [(run, mirror), (mirror, run)] if mirror else []:
        if any(inner.path.is_relative_to(outer.path / name) for name in layout.PROGRESS):
            raise UserError(f"{inner.path} lies among {outer.path}'s own files. Name another.")
    return run, mirror


@contextlib.contextmanager
def claimed(run: RunFolder, mirror: RunFolder | None, restart: bool = False) -> Iterator[None]:
    """Locks both folders and clears what a kill left. Unless `restart`, they must be one run."""
    both = list(filter(None, (run, mirror)))

    def claim() -> None:
        for folder in both:
            ownership.check_free(folder)
        for folder in both:
            stack.enter_context(ownership.locked(folder))
        if mirror and not restart:
            with atomic.writing(run.path):
                ownership.pair(run, mirror)
        for folder in both:
            if folder.steps() and not restart:
                folder.record()  # a damaged one that could not be mended stops us here
            with atomic.writing(folder.path):
                folder.sweep()
            for step, path in folder.saved():
                if path.name != str(step):
                    notice(f"Found step {step} in {path}. It is used, but never deleted.")

    with contextlib.ExitStack() as stack:
        hosts.on_leader(claim)
        try:
            yield
        except UserError:
            if hosts.is_leader():
                with contextlib.suppress(OSError, UserError):  # a failed save may fill the disk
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


def is_finished(
    config: Config,
    run: RunFolder,
    mirror: RunFolder | None,
    advice: str = "raise train.steps or train.epochs",
) -> bool:
    """Whether a whole checkpoint reaches the run's length. If so, tidies up and says so."""

    def verify(folder: epath.Path) -> None:
        checkpoint.on_all_hosts(lambda: checkpoint.verify(folder))

    step, _ = restoring.newest_whole(run, mirror, verify, least=config.train.steps)
    if step and hosts.is_leader():
        History(run, step).close()
        saver = saving.Saver(run, mirror, config.train.keep_checkpoints)
        saver.back_up(verified=step)  # the last one may have been cut off
        saver.close()
        notice(f"The run in {run.path} is finished, at step {step}. To continue it, {advice}.")
    return bool(step)
