"""What `run.json` says of a run. See docs/format.md."""

import os
import uuid
from typing import NamedTuple

from gpt2_jax.checkpoint.records import Record
from gpt2_jax.config.keys import Config
from gpt2_jax.data.dataset import Dataset
from gpt2_jax.planning.plans import Plan
from gpt2_jax.weights.formats import native
from gpt2_jax.weights.source import Source
from gpt2_jax.weights.task import Task

# Resolved, these are absolute paths, so that a run resumes from any working directory.
PLACES = ("data.train", "data.validation", "data.cache_dir", "train.backup_dir")


class Identity(NamedTuple):
    """Fixed at a run's first start."""

    id: str  # format 1 has no key for the first weights' fingerprint, so it stands after a dash
    origin: int  # all that the first version knows of them

    @classmethod
    def new(cls, fingerprint: str, origin: int) -> "Identity":
        return cls(f"{uuid.uuid4().hex}-{fingerprint}", origin)

    @classmethod
    def of(cls, record: Record) -> "Identity":
        return cls(record["id"], record["origin"])

    @property
    def fingerprint(self) -> str:
        """Of the first weights; empty for a run of the first version."""
        return self.id.partition("-")[2]


def stored(record: Record, which: str) -> Config:
    """Returns the run's config as "asked" or as "resolved"."""
    values = {key: tuple(x) if isinstance(x, list) else x for key, x in record[which].items()}
    return Config().changed(values)


def task_of(record: Record) -> Task | None:
    return Task.from_record(record["task"], "the run") if record.get("task") else None


def build(
    identity: Identity,
    asked: Config,
    config: Config,
    source: Source,
    dataset: Dataset,
    plan: Plan,
    validation: str,
) -> Record:
    places = {key: _absolute(config[key]) for key in PLACES}
    mesh = {f"mesh.{axis}": size for axis, size in plan.recipe.setup.mesh.shape.items()}
    return native.describe(source) | {
        **identity._asdict(),
        "corpus": dataset.fingerprint,
        "validation": validation,
        "devices": plan.target.name,
        "asked": asked.flat(),
        "resolved": config.flat() | mesh | places,
    }


def _absolute(path: str | tuple[str, ...]) -> str | tuple[str, ...]:
    if isinstance(path, tuple):
        return tuple(str(_absolute(one)) for one in path)
    is_local = path and not path.startswith(("gs://", "tfds:"))
    return os.path.join(os.getcwd(), path) if is_local and not os.path.isabs(path) else path
