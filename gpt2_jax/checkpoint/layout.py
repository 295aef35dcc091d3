"""Lists the names in a run folder. Whatever has another name is the user's. See docs/format.md."""

import os
from pathlib import Path

RECORD = "run.json"
EXPORT_RECORD = "export.json"  # in its place, in an export
TOKENIZER = "tokenizer"
CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
SAMPLES = "samples"
EVENTS = "tensorboard"
PLOT = "loss.png"
EXTRAS = "extras"  # further small files, which go to the backup and come back from it
BASE = "frozen_base"  # the checkpoint of another run that this one's adapters lie on
DAMAGED = "damaged"
EARLIER = "earlier"  # what each restart set aside
FORKS = "forks"  # in a backup: other continuations of its run
LOCK = ".lock"
SAVED = ".saved"  # there from the first checkpoint on
BEST, LAST = "best", "last"  # these name a checkpoint, and are never written

# What training adds to a folder, in the order in which a restart sets it aside.
PROGRESS = (CHECKPOINTS, FORKS, DAMAGED, METRICS, SAMPLES, EVENTS, PLOT, EXTRAS, BASE, SAVED)
RUN_NAMES = (RECORD, TOKENIZER, EARLIER, LOCK, BEST, LAST, *PROGRESS)


def looks_like_run(folder: Path) -> bool:
    """Returns whether a folder may be a run, even one that is starting or has lost its record."""
    if os.path.lexists(folder / SAVED):
        return True
    if os.path.isfile(folder / RECORD):
        return any(os.path.lexists(folder / name) for name in (CHECKPOINTS, TOKENIZER, LOCK))
    return os.path.isfile(folder / LOCK) and os.listdir(folder) == [LOCK]
