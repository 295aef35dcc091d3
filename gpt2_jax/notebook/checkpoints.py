"""Finds a run's best or newest checkpoint, which after a disconnect may be only in its backup."""

import functools
import json
import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpt2_jax.checkpoint import checkpoint, files, naming, run_folder
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.errors import Damaged, UserError, notice
from gpt2_jax.training import history
from gpt2_jax.training.folders import RunFolders


class Checkpoint(NamedTuple):
    """Describes a saved step, in the run's folder or in its backup."""

    home: RunFolder
    step: int
    score: float  # lower is better
    mark: str  # a checksum, which tells it from the same step of a restarted run

    @property
    def path(self) -> Path:
        """Returns the checkpoint's folder."""
        return Path(self.home.checkpoint(self.step))

    def describe(self) -> str:
        """Returns the step and its held-out metrics in words."""
        rows = [row for row in history.read_rows(self.home, self.step) if row["step"] == self.step]
        held_out = [
            f"{name.removeprefix('val_')} {value:.4f}"
            for row in rows
            for name, value in row.items()
            if name.startswith("val_") and value is not None
        ]
        return f"step {self.step}" + f" (held out: {', '.join(held_out)})" * bool(held_out)


def offered(folders: RunFolders) -> dict[str, Checkpoint]:
    """Returns the `best` and the `newest` checkpoint, preferring a local copy to the backup's."""
    places = folders.homes()
    found = [saved for place in places if place.exists() for saved in _saved(place)]

    def first_whole(rank: Callable[[Checkpoint], tuple[float, ...]]) -> Checkpoint:
        for saved in sorted(found, key=rank):
            if saved.home is folders.run or _is_whole(saved.path, saved.mark):
                return saved
        raise UserError(
            f"There is no whole checkpoint in {' or '.join(str(place.path) for place in places)}. "
            "Check the run's name, or train first."
        )

    return {
        "best": first_whole(lambda saved: (saved.score, -saved.step)),
        "newest": first_whole(lambda saved: (-saved.step,)),
    }


@functools.cache  # keyed by the mark too, as another checkpoint may take the same path
def _is_whole(folder: Path, mark: str) -> bool:
    """Returns whether the weights are intact, since a disconnect may cut Drive's upload short."""
    try:
        checkpoint.verify(files.locate(folder), ("weights",))
    except Damaged as error:
        notice(f"Passing over {folder}, which is damaged: {error}")
        return False
    return True


def _saved(place: RunFolder) -> list[Checkpoint]:
    """Returns a folder's checkpoints. Only the best has a score, if it is the folder's default."""
    best = place.best()
    if best is not None and naming.candidates(place, place.path)[0].step != best:
        best = None
    return [
        Checkpoint(
            place,
            step,
            run_folder.score(facts) if step == best else math.inf,
            f"{zlib.crc32(json.dumps(facts['tensors'], sort_keys=True).encode()):08x}",
        )
        for step, facts in place.manifests()
    ]
