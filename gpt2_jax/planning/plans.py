"""Finds the fastest recipe that fits, from shapes alone."""

import dataclasses
from typing import Any

import jax
from ml_collections import ConfigDict

from gpt2_jax.inference import generation
from gpt2_jax.model.shape import Shape
from gpt2_jax.planning import candidates, estimate, measure
from gpt2_jax.planning.targets import Target
from gpt2_jax.runtime import GIB
from gpt2_jax.step.state import Recipe, abstract_state

SPARE = 0.05
MOST_TRIES = 4
# Python, JAX, the compiler and a tokenizer; an accelerator's runtime takes more.
_PROCESS = {"cpu": 1 * GIB, "gpu": 3 * GIB, "tpu": 3 * GIB}


@dataclasses.dataclass(frozen=True)
class Plan:
    target: Target
    recipe: Recipe
    method: str
    resident: dict[str, int]  # bytes on one device, all the time
    passing: dict[str, int]  # and beside those, during each activity
    host: int  # bytes of the host's own memory
    saves_in_background: bool
    step: Any = None  # compiled

    @property
    def peak(self) -> int:
        return sum(self.resident.values()) + max(self.passing.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.target.limit and self.host <= (self.target.host_limit or self.host)


def make_plan(config: ConfigDict, shape: Shape, target: Target, tries: int = MOST_TRIES) -> Plan:
    """The plan of the fastest recipe that fits, or else of the leanest.

    `tries` limits the steps compiled: with 1 it is the leanest, and with 0 all is estimated.
    """
    options = candidates.candidates(config, shape, target)
    resident = _resident(options[0], target)
    room = (1 - SPARE) * target.limit - sum(resident.values())
    compile = tries > 0 and target.method == "compiler"
    measured: dict[Recipe, tuple[int, Any]] = {}
    if compile:
        recipe = _search(options, room, target.limit, tries, measured)
    else:
        recipe = next((r for r in options if estimate.step(r) <= room), None) or _leanest(options)
    need, step = measured.get(recipe, (estimate.step(recipe), None))
    passing = {"update": need}
    if need + sum(resident.values()) <= target.limit:
        passing |= _between_updates(config, recipe, measure if compile else estimate)
    host, background, passing["saving"] = _saving(config, recipe, target)
    method = "compiler" if compile else "estimate"
    plan = Plan(target, recipe, method, resident, passing, host, background, step)
    if target.hardware.platform == "cpu":
        return dataclasses.replace(plan, host=plan.peak * jax.local_device_count())
    return plan


def _leanest(options: list[Recipe]) -> Recipe:
    return min(options, key=estimate.step)


def _search(options: list[Recipe], room: float, limit: int, tries: int, measured: dict) -> Recipe:
    """Compiles the best guess, corrects the estimates by the result, and guesses again."""
    best, leanest, correction = None, _leanest(options), 1.0
    for tries_left in reversed(range(tries)):
        faster = options[: options.index(best)] if best else options
        too_large = [estimate.step(r) for r, (need, _) in measured.items() if need > room]
        hope = 1.15 if best else 1  # once one fits, a guess that fails costs only time
        most = min([hope * room / correction, *(size - 1 for size in too_large)])
        guess = next((r for r in faster if r not in measured and estimate.step(r) <= most), None)
        if best is None and (guess is None or not tries_left):
            guess = leanest
        if guess is None or guess in measured:
            break
        measured[guess] = measure.step(guess, limit)
        correction = max(measured[guess][0], 1) / estimate.step(guess)
        best = guess if measured[guess][0] <= room else best
    return best or min(measured, key=lambda recipe: measured[recipe][0])


def _resident(recipe: Recipe, target: Target) -> dict[str, int]:
    state = abstract_state(recipe)
    parts = {
        "weights": estimate.device_bytes(state.weights),
        "optimizer": estimate.device_bytes(state.optimizer),
    }
    if target.hardware.platform == "cpu":
        parts["process"] = _PROCESS["cpu"] // jax.local_device_count()
    return parts


def validates(config: ConfigDict) -> bool:
    return bool(
        config.train.eval_every and (config.data.validation or config.data.validation_fraction)
    )


def _between_updates(config: ConfigDict, recipe: Recipe, sizer: Any) -> dict[str, int]:
    parts = {}
    if validates(config):
        parts["validation"] = sizer.validation(recipe)
    if config.train.sample_every:
        prompt = len(config.train.sample_prompt.encode())  # no token is less than a byte
        sizes = generation.largest_sizes(recipe.setup, prompt, config.train.sample_tokens)
        parts["sampling"] = sizer.sampling(recipe, *sizes)
    return parts


def _saving(config: ConfigDict, recipe: Recipe, target: Target) -> tuple[int, bool, int]:
    """The host's need, whether saves run in the background, and a device's need for them."""
    state, platform = abstract_state(recipe), target.hardware.platform
    here = len([d for d in target.devices if d.process_index == target.devices[0].process_index])
    size = estimate.device_bytes(state)
    largest = max(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    checked = 2 * largest * bool(config.train.backup_dir)  # a backup is read back, stack by stack
    checksum = 8 * recipe.setup.shape.n_vocab * recipe.setup.shape.n_embd // recipe.setup.mesh.size
    if platform != "cpu":  # the state is copied to the host, and written from there
        return _PROCESS[platform] + size * here + checked, True, checksum
    # On a CPU, training on during a save would hold the state twice.
    background = size * here < GIB
    return 0, background, size * background + checked + checksum
