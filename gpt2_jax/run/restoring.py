"""Finds a run's newest whole checkpoint, here or in the mirror, and makes a state of it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict

from gpt2_jax import hosts
from gpt2_jax.errors import Damaged, UserError, notice
from gpt2_jax.step.state import Recipe, State, abstract_state, first_state
from gpt2_jax.storage import atomic, checkpoint
from gpt2_jax.storage import mirror as mirrors
from gpt2_jax.storage.run_folder import RunFolder
from gpt2_jax.weights.placement import to_devices


def newest_step(run: RunFolder, mirror: RunFolder | None) -> int:
    return max([0, *run.steps(), *(mirror.steps() if mirror else [])])


def newest_whole(
    run: RunFolder, mirror: RunFolder | None, load: Callable[[epath.Path], Any], least: int = 0
) -> tuple[int, Any]:
    """The step and `load`'s result, or (0, None) if no whole checkpoint reaches step `least`."""
    while True:
        found = hosts.on_leader(lambda: _fetch_newest(run, mirror))
        step = hosts.largest(-1 if found is None else found)[0]
        if step < least:
            return 0, None
        try:
            return step, load(run.checkpoint(step))
        except Damaged as error:
            problem = str(error)
        hosts.on_leader(lambda: _set_aside(run, step, problem))  # noqa: B023


def nothing_left(run: RunFolder, mirror: RunFolder | None, problems: list[str]) -> UserError:
    return UserError(
        f"The run in {run.path} has had checkpoints, but no whole one is left. Restore one from a "
        "copy, or begin anew with --restart."
    )


def _fetch_newest(run: RunFolder, mirror: RunFolder | None) -> int:
    while mirror and (step := newest_step(run, mirror)) > newest_step(run, None):
        notice(f"Copying step {step} from the backup in {mirror.path}.")
        with atomic.writing(run.path):
            mirrors.copy_logs(mirror, run)
            try:
                mirrors.copy_checkpoint(mirror, run, step)
            except Damaged:
                _set_aside(mirror, step, f"its copy in {mirror.path} is cut short or corrupt")
    return max(run.steps(), default=-1)


def _set_aside(run: RunFolder, step: int, problem: str) -> None:
    with atomic.writing(run.path):
        place = run.set_aside(step)
    notice(
        f"Warning: checkpoint {step} is damaged: {problem}. It is set aside in {place}, and the "
        "run falls back to the newest whole one, or else to its start."
    )


def load_state(recipe: Recipe, folder: epath.Path) -> State:
    facts, wanted = checkpoint.manifest(folder), abstract_state(recipe)
    # One by one, so that a change of dtype never holds the whole model in both.
    weights = {
        name: checkpoint.load(folder, "weights", {name: x.sharding})[name].astype(x.dtype)
        for name, x in wanted.weights.items()
    }
    stored = facts["tensors"]["optimizer"] if facts["optimizer"] == recipe.optimizer.name else {}
    slots = flatten_dict(wanted.optimizer, sep="/")
    optimizer: dict[str, Any] | None = None
    if all(stored.get(name, {}).get("shape") == list(x.shape) for name, x in slots.items()):
        where = {name: x.sharding for name, x in slots.items()}
        loaded = checkpoint.load(folder, "optimizer", where) if where else {}
        optimizer = {
            name: {slot: loaded[f"{name}/{slot}"] for slot in own}
            for name, own in wanted.optimizer.items()
        }
    else:
        notice("The optimizer or the trained weights have changed, so its statistics start anew.")
        optimizer = first_state(recipe, weights).optimizer

    def scalar(name: str) -> jax.Array:
        target = getattr(wanted, name)
        return to_devices(np.array(facts[name], target.dtype), target.sharding)

    return State(scalar("step"), weights, optimizer, scalar("loss_scale"), scalar("steady_steps"))
