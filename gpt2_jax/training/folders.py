"""A run lives in a folder and perhaps a backup, which are locked and searched together."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from etils import epath

from gpt2_jax import hosts
from gpt2_jax.checkpoint import atomic, checkpoint, files, layout, mirror, orbax_io, ownership
from gpt2_jax.checkpoint.records import Record
from gpt2_jax.checkpoint.run_folder import RunFolder, score
from gpt2_jax.config.keys import Config
from gpt2_jax.errors import Damaged, UserError, notice

T = TypeVar("T")


class _Damage(NamedTuple):
    home: RunFolder
    step: int
    folder: epath.Path
    problem: str


@dataclasses.dataclass(frozen=True)
class RunFolders:
    """A run is saved in the folder `run`, and copied to `backup` if there is one."""

    run: RunFolder
    backup: RunFolder | None = None

    @classmethod
    def named(cls, config: Config, workdir: files.PathLike) -> "RunFolders":
        """Returns `workdir` with the config's backup. It checks both paths, and touches neither."""
        if not str(workdir):
            raise UserError("The workdir is empty. Name a folder for the run.")
        run = RunFolder(workdir)
        backup = RunFolder(config.train.backup_dir) if config.train.backup_dir else None
        folders = cls(run, backup)
        for folder in folders.all:
            files.check_mounted(folder.path)
            orbax_io.check_path(folder.path, saving=folder is run)
        if backup and backup.path == run.path:
            raise UserError("train.backup_dir is the run folder itself. Name a second folder.")
        for inner, outer in [(run, backup), (backup, run)] if backup else []:
            if any(inner.path.is_relative_to(outer.path / name) for name in layout.PROGRESS):
                raise UserError(f"{inner.path} lies among {outer.path}'s own files. Name another.")
        return folders

    @property
    def all(self) -> list[RunFolder]:
        """Returns the run folder, and then the backup if there is one."""
        return [self.run, self.backup] if self.backup else [self.run]

    def homes(self) -> list[RunFolder]:
        """Returns the folders with this run's checkpoints. Another machine's fork is left out."""
        return [self.run, mirror.own_backup(self.run, self.backup)] if self.backup else [self.run]

    def has_saved(self) -> bool:
        """Returns whether the run has ever saved a step after its start."""
        return any(folder.has_saved() for folder in self.all)

    def newest_step(self) -> int:
        """Returns the newest saved step, whole or not, or 0 if there is none."""
        return max((step for home in self.homes() for step in home.steps()), default=0)

    @contextlib.contextmanager
    def claimed(self, restart: bool = False) -> Iterator[None]:
        """Locks the folders and clears what a kill left. Unless `restart`, they must be one run."""

        def claim() -> None:
            for folder in self.all:
                ownership.check_free(folder)
            for folder in self.all:
                stack.enter_context(ownership.locked(folder))
            if self.backup and not restart:
                with atomic.writing(self.run.path):
                    ownership.pair(self.run, self.backup)
            for folder in self.all:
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
                        self.run.sweep()
                raise

    def record_to_resume(self) -> Record | None:
        """Returns the record of the run to resume, or None for a new run.

        A run that has saved nothing but its start counts as new, so anything may still change.
        """
        if any(folder.steps() for folder in self.all):
            record = self.run.record()
            return record if self.has_saved() else None
        if self.has_saved():
            raise self.nothing_left([])
        return None

    def restart(self) -> None:
        """Sets the checkpoints and logs aside, in the backup too. All hosts call this together."""

        def set_aside() -> None:
            for folder in reversed(self.all):
                with atomic.writing(folder.path):
                    if place := folder.begin_anew():
                        notice(f"Starting anew. What {folder.path} held is now in {place}.")

        hosts.on_leader(set_aside)

    def newest_whole(self, load: Callable[[epath.Path], T], least: int = 0) -> tuple[int, T | None]:
        """Loads the newest whole checkpoint, and only then sets the damaged ones after it aside.

        Returns:
            The step and `load`'s result; (0, None) if the run has never reached a save, or if
            `least` is above 0 and no whole checkpoint reaches it.

        Raises:
            UserError: the run has had checkpoints and none is whole, or one cannot be read.
        """
        run, damage = self.run, list[_Damage]()
        candidates = self._candidates(least, damage)
        while True:
            # Only the leader looks, and it tells the others a place in the run's list.
            found = hosts.on_leader(lambda: _advance(candidates, run))
            (index,) = hosts.largest(-1 if found is None else found)
            if index < 0:
                break
            step, folder = checkpoint.on_all_hosts(run.saved)[index]
            try:
                result = load(folder)
            except Damaged as error:
                damage.append(_Damage(run, step, folder, str(error)))
                continue
            hosts.on_leader(lambda: self._after_loading(step, damage))  # noqa: B023
            return step, result

        def check_new() -> None:
            if not least and self.has_saved():
                raise self.nothing_left([entry.problem for entry in damage])

        hosts.on_leader(check_new)
        hosts.on_leader(lambda: None if least else _set_aside(damage))  # step 0 can be made again
        return 0, None

    def _candidates(self, least: int, damage: list[_Damage]) -> Iterator[tuple[int, epath.Path]]:
        """Yields the checkpoints, newest first. The backup's are fetched as their turn comes."""
        run = self.run
        found = [(step, folder, home) for home in self.homes() for step, folder in home.saved()]
        for step, folder, home in sorted(found, key=lambda entry: -entry[0]):
            if step < least:
                return
            if home is run:
                yield step, folder
                continue
            notice(f"Copying step {step} from the backup in {home.path}.")
            try:
                if step in run.steps():  # which is damaged, and must make way for a whole one only
                    checkpoint.verify(folder)
                    _set_aside(damage)
                mirror.copy_logs(home, run, step)
                mirror.copy_checkpoint(folder, run, step)
            except Damaged:
                damage.append(_Damage(home, step, folder, f"{folder} is cut short or corrupt"))
            else:
                yield step, run.checkpoint(step)

    def _after_loading(self, step: int, damage: list[_Damage]) -> None:
        _set_aside(damage)
        with atomic.writing(self.run.path):
            if step:
                self.run.mark_saved()
            if self.backup:
                _fetch_best(self.run, mirror.own_backup(self.run, self.backup), step)

    def nothing_left(self, problems: list[str]) -> UserError:
        """Returns the error for a run that has lost its checkpoints, and must not start unasked."""
        places = [
            str(folder.path / name)
            for folder in self.all
            for name in files.names(folder.path)
            if name == layout.DAMAGED or name.startswith(f"{layout.CHECKPOINTS} (")
        ]
        return UserError(
            f"The run in {self.run.path} has had checkpoints, but no whole one is left"
            f"{': ' if problems else ''}{'; '.join(problems)}. "
            + (f"There may be one in {' or '.join(places)}. " if places else "")
            + f"Put a copy in {self.run.checkpoints}, or train from step 0 with --restart (in "
            "Python, restart=True), which sets aside what is there."
        )


def _advance(candidates: Iterator[tuple[int, epath.Path]], run: RunFolder) -> int | None:
    with atomic.writing(run.path):
        found = next(candidates, None)
    return found and run.saved().index(found)


def _set_aside(damage: list[_Damage]) -> None:
    while damage:
        home, step, folder, problem = damage.pop(0)
        with atomic.writing(home.path):
            aside = home.set_aside(step, folder)
        notice(f"Warning: checkpoint {step} is damaged: {problem}. It is set aside in {aside}.")


def _fetch_best(run: RunFolder, backup: RunFolder, step: int) -> None:
    """So that a new machine has the best checkpoint too."""
    best = backup.best() if backup.steps() else None
    if best is None or best > step or best in run.steps():
        return
    facts = checkpoint.manifest(backup.checkpoint(best))
    if any(loss < score(facts) for loss in run.val_losses(facts["validation"]).values()):
        return
    try:
        mirror.copy_checkpoint(backup.checkpoint(best), run, best)
    except Damaged:
        notice(f"Warning: the best checkpoint, {backup.checkpoint(best)}, is damaged.")
