"""Tells whether two folders hold one line of training, or two that have parted.

Each manifest lists the checkpoints that came before it, by a fingerprint of their tensors.
"""

import json
import zlib

from gpt2_jax.checkpoint.checkpoint import Manifest
from gpt2_jax.checkpoint.run_folder import RunFolder

Lineage = dict[int, int]  # a fingerprint for each step that was saved on the way

_MOST_ANCESTORS = 1000


def fingerprint(manifest: Manifest) -> int:
    """Returns a number that tells checkpoints apart by their tensors' checksums."""
    return zlib.crc32(json.dumps(manifest["tensors"], sort_keys=True).encode())


def of(run: RunFolder) -> Lineage:
    """Returns the lineage of the newest checkpoint with a whole manifest, or an empty one."""
    for step, manifest in run.manifests():
        return dict(manifest.get("ancestors", [])) | {step: fingerprint(manifest)}
    return {}


def ancestors(run: RunFolder, step: int) -> list[list[int]]:
    """Returns the earlier checkpoints to list in the manifest of `step`, which is being saved."""
    return sorted([*entry] for entry in of(run).items() if entry[0] < step)[-_MOST_ANCESTORS:]


def have_met(one: Lineage, other: Lineage) -> bool:
    """Returns whether two lineages share a checkpoint, which shows that they are one run."""
    return bool(one.items() & other.items())


def have_parted(one: Lineage, other: Lineage) -> bool:
    """Returns whether neither lineage leads to the other, as far as the later one remembers."""
    if not (one and other):
        return False
    behind, ahead = sorted((one, other), key=max)
    step = max(behind)
    return step >= min(ahead) and ahead.get(step) != behind[step]
