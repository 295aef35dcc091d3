"""Claims a run folder, and its mirror, for one trainer."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from gpt2_jax.errors import UserError, notice
from gpt2_jax.storage import atomic, records
from gpt2_jax.storage import mirror as mirrors
from gpt2_jax.storage.run_folder import RunFolder


@contextlib.contextmanager
def locked(run: RunFolder) -> Iterator[None]:
    """The system holds the lock, so it ends with the process. A bucket has none."""
    if records.is_remote(run.path):
        yield
        return
    folder = Path(run.path)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    with atomic.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another trainer is using {folder}. Let it end, or give another folder."
            ) from None
    try:
        yield
    finally:
        lock.release()
        if not run.exists():  # a refused start leaves nothing behind
            with contextlib.suppress(OSError):
                (folder / ".lock").unlink(missing_ok=True)
                for path in made:
                    path.rmdir()


def check_free(run: RunFolder) -> None:
    """A folder that is no run must hold nothing that a run would replace or hide."""
    if run.exists():
        return
    ours = [run.metrics, run.samples, run.plot, run.checkpoints, run.events]
    models = [
        run.path / name for name in ("tokenizer", "export.json", "model.safetensors", "checkpoint")
    ]
    if taken := [path.name for path in ours + models if path.exists()]:
        raise UserError(
            f"{run.path} is not a run folder (it has no run.json), but it holds {taken[0]}. "
            "Give a new or empty folder."
        )


def pair(run: RunFolder, mirror: RunFolder) -> None:
    """Checks that both are one run. On a new machine, takes the run's record from the mirror."""
    if not (mirror.exists() and mirror.steps()):
        return
    if not (run.exists() and run.steps()):
        notice(f"Found a backup in {mirror.path}.")
        mirrors.copy_record(mirror, run)
    elif run.record()["id"] != mirror.record()["id"]:
        raise UserError(
            f"{mirror.path} is the backup of another run than {run.path}. Give another "
            "train.backup_dir, or a new --workdir to continue from that backup."
        )
