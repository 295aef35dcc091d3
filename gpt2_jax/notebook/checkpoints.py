"""Finds a run's best or newest checkpoint, which after a disconnect only its backup may hold."""

import json
import math
import zlib
from pathlib import Path
from typing import NamedTuple

from gpt2_jax.errors import UserError
from gpt2_jax.run import history
from gpt2_jax.storage import mirror as mirrors
from gpt2_jax.storage import run_folder
from gpt2_jax.storage.run_folder import RunFolder


class Checkpoint(NamedTuple):
    home: RunFolder
    step: int
    score: float  # the best has the least
    mark: str  # tells it from the same step of a run that was begun anew

    @property
    def path(self) -> Path:
        return Path(self.home.checkpoint(self.step))

    def describe(self) -> str:
        rows = [row for row in history.read_rows(self.home, self.step) if row["step"] == self.step]
        held_out = [
            f"{name.removeprefix('val_')} {value:.4f}"
            for row in rows
            for name, value in row.items()
            if name.startswith("val_") and value is not None
        ]
        return f"step {self.step}" + f" (held out: {', '.join(held_out)})" * bool(held_out)


def offered(run: RunFolder, backup: RunFolder | None) -> dict[str, Checkpoint]:
    """The `best` and the `newest`. A copy on the local disk goes before the backup's."""
    places = [run, *([mirrors.own_backup(run, backup)] if backup else [])]
    found = [checkpoint for place in places if place.exists() for checkpoint in _saved(place)]
    if not found:
        raise UserError(
            f"There is no checkpoint in {' or '.join(str(place.path) for place in places)}. Check "
            "the run's name, or train first."
        )
    newest = max(found, key=lambda checkpoint: checkpoint.step)
    best = min(found, key=lambda checkpoint: (checkpoint.score, -checkpoint.step))
    return {"best": best, "newest": newest}


def _saved(place: RunFolder) -> list[Checkpoint]:
    best = place.best()
    return [
        Checkpoint(
            place,
            step,
            run_folder.score(facts) if step == best else math.inf,
            f"{zlib.crc32(json.dumps(facts['tensors'], sort_keys=True).encode()):08x}",
        )
        for step, facts in place.manifests()
    ]
