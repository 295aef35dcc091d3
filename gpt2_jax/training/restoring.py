"""Finds a run's newest whole checkpoint, here or in the backup, and makes a state of it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict

from gpt2_jax import hosts
from gpt2_jax.checkpoint import atomic, checkpoint, files, layout
from gpt2_jax.checkpoint import mirror as mirrors
from gpt2_jax.checkpoint.run_folder import RunFolder, score
from gpt2_jax.errors import Damaged, UserError, notice
from gpt2_jax.model.config import is_stacked
from gpt2_jax.model.gpt2 import Weights
from gpt2_jax.step.state import State, StepConfig, abstract_state, first_state
from gpt2_jax.weights import lora
from gpt2_jax.weights.formats import native
from gpt2_jax.weights.placement import place, to_devices
from gpt2_jax.weights.source import Source

T = TypeVar("T")


class _Damage(NamedTuple):
    home: RunFolder
    step: int
    folder: epath.Path
    problem: str


def newest_step(run: RunFolder, mirror: RunFolder | None) -> int:
    return max([0, *run.steps(), *(mirrors.own_backup(run, mirror).steps() if mirror else [])])


def newest_whole(
    run: RunFolder, mirror: RunFolder | None, load: Callable[[epath.Path], T], least: int = 0
) -> tuple[int, T | None]:
    """Loads the newest whole checkpoint, and only then sets the damaged ones after it aside.

    Returns:
      The step and `load`'s result; (0, None) if the run has never reached a save, or if `least`
      is above 0 and no whole checkpoint reaches it.

    Raises:
      UserError: the run has had checkpoints and none is whole, or one cannot be read.
    """
    damage: list[_Damage] = []
    candidates = _candidates(run, mirror, least, damage)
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
        hosts.on_leader(lambda: _settle(run, mirror, step, damage))  # noqa: B023
        return step, result

    def check_new() -> None:
        if not least and any(folder.has_saved() for folder in filter(None, (run, mirror))):
            raise nothing_left(run, mirror, [entry.problem for entry in damage])

    hosts.on_leader(check_new)
    hosts.on_leader(lambda: None if least else _set_aside(damage))  # step 0 can be made again
    return 0, None


def _advance(candidates: Iterator[tuple[int, epath.Path]], run: RunFolder) -> int | None:
    with atomic.writing(run.path):
        found = next(candidates, None)
    return found and run.saved().index(found)


def _candidates(
    run: RunFolder, mirror: RunFolder | None, least: int, damage: list[_Damage]
) -> Iterator[tuple[int, epath.Path]]:
    """The run's checkpoints, newest first. The backup's are fetched as their turn comes."""
    homes = [run, mirrors.own_backup(run, mirror)] if mirror else [run]
    found = [(step, folder, home) for home in homes for step, folder in home.saved()]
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
            mirrors.copy_logs(home, run, step)
            mirrors.copy_checkpoint(folder, run, step)
        except Damaged:
            damage.append(_Damage(home, step, folder, f"{folder} is cut short or corrupt"))
        else:
            yield step, run.checkpoint(step)


def _settle(run: RunFolder, mirror: RunFolder | None, step: int, damage: list[_Damage]) -> None:
    """Once `step` has loaded."""
    _set_aside(damage)
    with atomic.writing(run.path):
        if step:
            run.mark_saved()
        if mirror:
            _fetch_best(run, mirrors.own_backup(run, mirror), step)


def _set_aside(damage: list[_Damage]) -> None:
    while damage:
        home, step, folder, problem = damage.pop(0)
        with atomic.writing(home.path):
            aside = home.set_aside(step, folder)
        notice(f"Warning: checkpoint {step} is damaged: {problem}. It is set aside in {aside}.")


def _fetch_best(run: RunFolder, mirror: RunFolder, step: int) -> None:
    """So that a new machine has the best checkpoint too."""
    best = mirror.best() if mirror.steps() else None
    if best is None or best > step or best in run.steps():
        return
    facts = checkpoint.manifest(mirror.checkpoint(best))
    if any(loss < score(facts) for loss in run.val_losses(facts["validation"]).values()):
        return
    try:
        mirrors.copy_checkpoint(mirror.checkpoint(best), run, best)
    except Damaged:
        notice(f"Warning: the best checkpoint, {mirror.checkpoint(best)}, is damaged.")


def nothing_left(run: RunFolder, mirror: RunFolder | None, problems: list[str]) -> UserError:
    """For a run that has had checkpoints, which must not start from 0 unasked."""
    places = [
        str(folder.path / name)
        for folder in filter(None, (run, mirror))
        for name in files.names(folder.path)
        if name == layout.DAMAGED or name.startswith(f"{layout.CHECKPOINTS} (")
    ]
    return UserError(
        f"The run in {run.path} has had checkpoints, but no whole one is left"
        f"{': ' if problems else ''}{'; '.join(problems)}. "
        + (f"There may be one in {' or '.join(places)}. " if places else "")
        + f"Put a copy in {run.checkpoints}, or train from step 0 with --restart (in Python, "
        "restart=True), which sets aside what is there."
    )


def load_weights(recipe: StepConfig, folder: epath.Path, source: Source | None = None) -> Weights:
    """A checkpoint's weights, placed and typed as the recipe says. Raises `Damaged`.

    A run with adapters takes its frozen weights from `source`.
    """
    if recipe.setup.shape.lora_rank:
        assert source and source.base
        return _on_base(recipe, folder, source)
    stored = checkpoint.on_all_hosts(lambda: checkpoint.manifest(folder))["tensors"]["weights"]
    wanted, weights = abstract_state(recipe).weights, dict[str, jax.Array]()
    # Few at a time, so that a change of dtype never holds the whole model in both.
    for group in checkpoint.groups(stored, wanted):
        loaded = checkpoint.load(folder, "weights", {name: wanted[name].sharding for name in group})
        weights |= {name: loaded.pop(name).astype(wanted[name].dtype) for name in group}
    return weights


def _on_base(recipe: StepConfig, folder: epath.Path, source: Source) -> Weights:
    model = lora.with_trained(source, *checkpoint.on_all_hosts(lambda: native.adapters(folder)))
    try:
        return place(model, recipe.setup.mesh, recipe.weights)
    except Damaged as error:  # of the base, for which no checkpoint must be set aside
        raise UserError(str(error)) from error


def _may_be_absent(name: str, shape: tuple[int, ...]) -> bool:
    """Earlier versions did not store a statistic of shape (1,)."""
    return shape[is_stacked(name) :] == (1,)


def load_state(recipe: StepConfig, folder: epath.Path, source: Source | None = None) -> State:
    """A checkpoint's state, placed and typed as the recipe says. Raises `Damaged`."""
    facts = checkpoint.on_all_hosts(lambda: checkpoint.manifest(folder))
    wanted, weights = abstract_state(recipe), load_weights(recipe, folder, source)
    stored = facts["tensors"]["optimizer"] if facts["optimizer"] == recipe.optimizer.name else {}
    slots = flatten_dict(wanted.optimizer, sep="/")
    zeros = {
        name: to_devices(np.zeros(x.shape, x.dtype), x.sharding)
        for name, x in slots.items()
        if stored and name not in stored and _may_be_absent(name, x.shape)
    }
    where = {name: x.sharding for name, x in slots.items() if name not in zeros}
    if all(stored.get(name, {}).get("shape") == list(slots[name].shape) for name in where):
        loaded = zeros | (checkpoint.load(folder, "optimizer", where) if where else {})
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
