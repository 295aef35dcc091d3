"""One fit of an estimator: a run whose folder need not outlast it."""

import dataclasses
import hashlib
import json
import tempfile
from pathlib import Path

from ml_collections import ConfigDict

from gpt2_jax import config as config_lib
from gpt2_jax.api.model import Model
from gpt2_jax.data import memory
from gpt2_jax.data.rows import Cells
from gpt2_jax.run import trainer
from gpt2_jax.storage.run_folder import RunFolder
from gpt2_jax.weights.resolve import resolve


def best_model(config: ConfigDict, rows: list[Cells], workdir: str | None) -> Model:
    """Trains on `rows`, in a temporary folder unless there is a `workdir`."""
    if workdir:
        # Named by the rows and the settings, so that folds and a search's trials stay apart.
        config = config_lib.changed(config, {"data.train": memory.stored(rows, config.data)})
        mark = json.dumps(config_lib.flatten(config) | {"data.train": Path(config.data.train).name})
        name = f"{config.task.kind}-{hashlib.sha256(mark.encode()).hexdigest()[:12]}"
        return _trained(config, None, Path(workdir, name))
    with tempfile.TemporaryDirectory(prefix="gpt2_jax-") as folder:
        config = config_lib.changed(config, {"data.cache_dir": str(Path(folder, "cache"))})
        return _trained(config, rows, Path(folder, "run"))


def _trained(config: ConfigDict, rows: list[Cells] | None, run: Path) -> Model:
    trainer.train(config, run, data=rows)
    return detached(run if RunFolder(run).best() is None else run / "best")


def detached(folder: Path) -> Model:
    """The model in `folder`, which may then be deleted."""
    source = resolve(folder)
    training = source.training()
    return Model(dataclasses.replace(source, training=lambda: training, unmerged=None))._loaded()
