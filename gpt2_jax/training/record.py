"""Reads what `run.json` says of a run. docs/format.md describes that file."""

import uuid
from typing import NamedTuple

from gpt2_jax.checkpoint.records import Record
from gpt2_jax.config.keys import Config
from gpt2_jax.weights.task import TaskRecord

# Resolved, these are absolute paths, so that a run resumes from any working directory.
PLACES = ("data.train", "data.validation", "data.cache_dir", "train.backup_dir")


class Identity(NamedTuple):
    """An identity tells a run from every other, and is fixed at its first start."""

    id: str  # format 1 has no key for the first weights' fingerprint, so it stands after a dash
    origin: int  # all that the first version knows of them

    @classmethod
    def new(cls, fingerprint: str, origin: int) -> "Identity":
        """Returns a fresh identity for a run whose first weights have these checksums."""
        return cls(f"{uuid.uuid4().hex}-{fingerprint}", origin)

    @classmethod
    def of(cls, record: Record) -> "Identity":
        """Returns the identity in a run's record."""
        return cls(record["id"], record["origin"])

    @property
    def fingerprint(self) -> str:
        """Returns the first weights' fingerprint, which is empty for a run of the first version."""
        return self.id.partition("-")[2]


def stored(record: Record, which: str) -> Config:
    """Returns the run's config as "asked" or as "resolved"."""
    values = {key: tuple(x) if isinstance(x, list) else x for key, x in record[which].items()}
    return Config().changed(values)


def task_of(record: Record) -> TaskRecord | None:
    """Returns the task of the run's head, or None if it has no head."""
    return TaskRecord.from_record(record["task"], "the run") if record.get("task") else None
