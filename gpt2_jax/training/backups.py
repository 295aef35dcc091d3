"""Keeps a run's backup current, in the background, and no faster than Drive can upload it."""

import concurrent.futures
import math
import shutil
import threading
import time
from collections.abc import Callable

from gpt2_jax.checkpoint import checkpoint, files, kept_base, mirror
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.errors import notice
from gpt2_jax.training.folders import RunFolders

# Mounted Drive takes a write into a local cache, and says nothing of when it has uploaded it.
UPLOAD_BYTES_A_SECOND = 10 * 2**20  # an assumption, on the slow side
BEST_SECONDS = 300  # after a backup, until a new best alone is reason for the next


class Backups:
    """Copies a run's checkpoints to its backup, in a thread.

    `guard` is held while the run's checkpoints are pruned, which must spare the steps `in_use`.
    """

    def __init__(self, folders: RunFolders, now: Callable[[], float] = time.monotonic) -> None:
        assert folders.backup
        self._run, self._backup, self._now = folders.run, folders.backup, now
        self.guard, self.in_use = threading.Lock(), set[int]()
        self._changed = threading.Condition()
        self._due, self._closing = math.inf, False  # when the next backup should begin
        self._last = self._idle_at = -math.inf  # when the last ended, and will be uploaded
        self._uploaded_at: dict[int, float] = {}  # of the steps that we copied or verified
        self._place, self._start_owed = self._backup.path, False
        self._base_tried = False
        self._worker = concurrent.futures.ThreadPoolExecutor(1)

    def request(self, only_best: bool = False) -> None:
        """Returns at once. The backup will take the checkpoint that is newest by then."""
        with self._changed:
            self._due = min(self._due, self._last + BEST_SECONDS if only_best else -math.inf)
            self._changed.notify()
        self._worker.submit(self._serve)

    def close(self) -> None:
        """Makes a backup that is still owed now, and waits for it."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._worker.shutdown()
        if self._start_owed:
            self._due, self._start_owed = -math.inf, False
            self._serve()

    def _serve(self) -> None:
        with self._changed:
            if self._due == math.inf:  # an earlier backup has served this request too
                return
            while not self._closing and (left := max(self._due, self._idle_at) - self._now()) > 0:
                self._changed.wait(left)
            self._due, self._last = math.inf, self._now()
        try:
            self.back_up()
        except Exception as error:  # the run goes on without it
            notice(
                f"Warning: the backup to {self._backup.path} failed, and its older copy stays: "
                f"{error}"
            )
        finally:
            self.in_use.clear()

    def back_up(self) -> None:
        """Copies the logs, the newest checkpoint, the best and the adapters' base, if any."""
        files.check_mounted(self._backup.path)
        with self.guard:
            if not any(steps := self._run.steps()):
                return
            newest, best = steps[0], self._run.best()
            # Step 0 can be made again, and is seldom the best for long.
            self._start_owed = best == 0 and not self._closing
            best = None if self._start_owed else best
            self.in_use.update([newest] if best is None else [newest, best])
            place = self._own_place()
        size = checkpoint.size(self._run.checkpoint(newest))
        mirror.copy_record(self._run, place)
        mirror.copy_logs(self._run, place, newest)
        mirror.copy_scores(self._run, place)
        if not self._holds(place, newest):
            _make_room(place, size, keep=set())
            self._copy(place, newest, size)
        place.mark_saved()
        if best is not None and not self._holds(place, best):
            if _make_room(place, size, keep={newest}):
                self._copy(place, best, size)
            else:
                notice(f"Warning: {place.path} has no room for the best checkpoint, step {best}.")
        self._prune(place)
        if not self._base_tried:  # once, since it is large and never changes
            self._base_tried = True
            kept_base.discard_if_damaged(place.path, self._run.path)
            kept_base.copy(self._run.path, place.path, self._run.record())

    def _own_place(self) -> RunFolder:
        place = mirror.own_backup(self._run, self._backup)
        if place.path != self._place:
            self._place = place.path
            self._uploaded_at.clear()
            notice(
                f"Warning: this run has forked. Another machine went on from the same backup, and "
                f"{self._backup.path} holds its model. Both are kept: {self._run.path} is backed "
                f"up to {place.path}."
            )
        place.sweep()
        return place

    def _holds(self, place: RunFolder, step: int) -> bool:
        """Returns whether a whole copy is there. One from an earlier start is verified once."""
        if step not in place.steps():
            return False
        if step not in self._uploaded_at and not mirror.refresh(self._run, place, step):
            notice(f"Warning: step {step} was damaged in {place.path}. It is copied there again.")
            return False
        self._uploaded_at.setdefault(step, -math.inf)
        return True

    def _copy(self, place: RunFolder, step: int, size: int) -> None:
        mirror.copy_checkpoint(self._run.checkpoint(step), place, step)
        self._idle_at = max(self._idle_at, self._now()) + size / UPLOAD_BYTES_A_SECOND
        self._uploaded_at[step] = self._idle_at

    def _prune(self, place: RunFolder) -> None:
        """The best and the two newest stay, and more until one has had time to upload."""
        uploaded, bests = False, place.bests()
        for rank, step in enumerate(place.steps()):
            if rank >= 2 and uploaded and step not in bests:
                place.remove(step)
            uploaded |= self._uploaded_at.get(step, -math.inf) <= self._now()


def _make_room(place: RunFolder, size: int, keep: set[int]) -> bool:
    """Removes the oldest checkpoints until `size` bytes fit, and returns whether they do.

    The best stays, which on a new machine may be one that the run lacks. So does an only one.
    """
    for step in sorted(set(place.steps()) - keep - place.bests()):
        if len(place.steps()) > 1 and not _has_room(place, size):
            place.remove(step)
    return _has_room(place, size)


def _has_room(place: RunFolder, size: int) -> bool:
    return files.is_remote(place.path) or shutil.disk_usage(place.path).free > 1.05 * size
