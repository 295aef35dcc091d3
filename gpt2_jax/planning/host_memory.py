"""Estimates what a run needs of the host's own memory."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax

from gpt2_jax.config.keys import Config
from gpt2_jax.model.config import EMBEDDINGS
from gpt2_jax.planning import estimate
from gpt2_jax.planning.targets import Target
from gpt2_jax.runtime import GIB
from gpt2_jax.step.state import StepConfig, abstract_state

# Python, JAX, the compiler and a tokenizer; an accelerator's runtime takes more.
PROCESS = {"cpu": 1 * GIB, "gpu": 3 * GIB, "tpu": 3 * GIB}
_FULL = 0.85  # a host that runs out kills the process, so no speed is worth more of it
_PIECE = 10**9  # bytes that a save which is not in the background moves at a time


class Saving(NamedTuple):
    """Holds the bytes that a save needs, and whether training goes on while it is written."""

    host: int  # bytes, the process included; on a CPU the device's figure counts instead
    device: int
    in_background: bool


def saving(config: Config, step_config: StepConfig, target: Target) -> Saving:
    """Returns what a save needs on the host and on a device."""
    state, platform = abstract_state(step_config), target.hardware.platform
    shape, mesh = step_config.setup.shape, step_config.setup.mesh
    summed = shape.n_vocab * shape.n_embd // mesh.size  # the most at a time
    if shape.lora_rank:  # only what is trained is saved, and a few rows of a table hardly count
        own = {name: state.weights[name] for name in step_config.trained if name not in EMBEDDINGS}
        state, summed = state._replace(weights=own), max(x.size for x in own.values())
    tensors = jax.tree.leaves(state)
    here = sum(d.process_index == target.devices[0].process_index for d in target.devices)
    here = min(here, mesh.size // mesh.shape["data"])  # one copy is saved
    parts = [estimate.device_bytes(x) for x in tensors for _ in range(here)]
    largest = max(x.size * x.dtype.itemsize for x in tensors)
    checked = 2 * largest * bool(config.train.backup_dir)  # a backup is read back, stack by stack
    checksum = 8 * summed
    beside = PROCESS[platform] + checked
    if platform == "tpu":  # the state is copied to the host, and written from there
        return Saving(beside + sum(parts), checksum, True)
    if platform == "gpu":
        whole = beside + pinned_pool(parts)
        # Smaller pieces may come first, whose regions add up to as much as the largest's.
        in_pieces = beside + 2 * pinned_pool([max(_PIECE, here * max(parts))])
        background = whole <= max(_FULL * (target.host_limit or math.inf), in_pieces)
        return Saving(whole if background else in_pieces, checksum, background)
    # On a CPU, training on during a save would hold the state twice.
    background = sum(parts) < GIB
    return Saving(0, sum(parts) // here * background + checked + checksum, background)


def pinned_pool(sizes: Iterable[int]) -> int:
    """Returns the pinned memory in which a GPU's runtime holds arrays of these sizes at once.

    XLA's allocator takes regions whose sizes are powers of two, and never gives one back.
    """
    total, region, gaps = 0, 2 * 2**20, [0]
    for size in sizes:
        if size > max(gaps):
            taken = max(region, 1 << (size - 1).bit_length())
            region = taken if taken > region else 2 * region
            total += taken
            gaps.append(taken)
        gaps[gaps.index(min(gap for gap in gaps if gap >= size))] -= size
    return total
