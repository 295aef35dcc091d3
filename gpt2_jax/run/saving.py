"""Saves the training state in the background, prunes old checkpoints, and keeps the mirror."""

import concurrent.futures
import shutil
import threading
from collections.abc import Callable
from typing import Any

import jax
from flax.traverse_util import flatten_dict

from gpt2_jax import hosts
from gpt2_jax.errors import UserError, notice
from gpt2_jax.runtime import GIB, return_freed_memory
from gpt2_jax.step.state import Recipe, State, abstract_state
from gpt2_jax.storage import checkpoint, records
from gpt2_jax.storage import mirror as mirrors
from gpt2_jax.storage.run_folder import RunFolder


def check_room(run: RunFolder, recipe: Recipe, copies: int, advice: str) -> None:
    """`copies` is the most checkpoints that the folder will hold at once."""
    if records.is_remote(run.path):
        return
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(abstract_state(recipe)))
    need, free = size * max(1, copies - len(run.steps())), shutil.disk_usage(run.path).free
    if free < need:
        raise UserError(
            f"{run.path} has {free / GIB:.3g} GiB free, but the checkpoints need {need / GIB:.3g} "
            f"more, at {size / GIB:.3g} each. Free some room, or {advice}."
        )


class Saver:
    def __init__(
        self, run: RunFolder, mirror: RunFolder | None, keep: int, spare_bytes: int = 0
    ) -> None:
        self._run, self._mirror, self._keep = run, mirror, keep
        # Apart, so that a slow mirror delays no save.
        self._saves = concurrent.futures.ThreadPoolExecutor(1)
        self._backups = concurrent.futures.ThreadPoolExecutor(1)
        self._saving: concurrent.futures.Future | None = None
        self._guard, self._being_copied = threading.Lock(), set[int]()

    def save(
        self, recipe: Recipe, state: State, facts: dict[str, Any], only_best: bool = False
    ) -> None:
        """Returns as soon as the state may be donated."""
        self.wait()
        step = int(state.step)
        items = {"weights": state.weights, "optimizer": flatten_dict(state.optimizer, sep="/")}
        facts = facts | {
            "step": step,
            "loss_scale": float(state.loss_scale),
            "steady_steps": int(state.steady_steps),
            "optimizer": recipe.optimizer.name,
        }
        try:
            finish = checkpoint.start_save(self._run.checkpoint(step), items, facts)
        except (OSError, ValueError) as error:
            raise self._failure(step, error) from error
        self._saving = self._saves.submit(self._finish, step, finish)

    def _finish(self, step: int, finish: Callable[[], None]) -> None:
        try:
            finish()
            return_freed_memory()
            if hosts.is_leader():
                with self._guard:
                    self._run.prune(self._keep, self._being_copied)
        except Exception as error:  # Orbax raises many kinds
            raise self._failure(step, error) from error
        self.back_up()

    def _failure(self, step: int, error: Exception) -> UserError:
        full = any(sign in str(error) for sign in ("No space", "ENOSPC", "quota"))
        cause = "the disk is full" if full else str(error).split(" [")[0][:300]
        return UserError(
            f"Cannot save step {step} in {self._run.path}: {cause}. Earlier checkpoints are whole. "
            "Make room there, then run the same command again."
        )

    def back_up(self) -> None:
        if self._mirror and hosts.is_leader():
            self._backups.submit(self._copy_newest, self._mirror)

    def _copy_newest(self, mirror: RunFolder) -> None:
        try:
            with self._guard:
                step = self._run.steps()[0]
                self._being_copied.add(step)
            mirrors.back_up(self._run, mirror, step)
        except Exception as error:  # the run goes on without it
            notice(
                f"Warning: the backup to {mirror.path} failed, and its older copy stays: {error}"
            )
        finally:
            self._being_copied.clear()

    def check(self) -> None:
        """Raises what a finished background save raised."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._saves.shutdown()
            self._backups.shutdown()
        if hosts.is_leader():  # one that was being copied has been spared
            self._run.prune(self._keep, ())
