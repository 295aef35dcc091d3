"""One fit of an estimator: a run whose folder need not outlast it."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from gpt2_jax.api.model import Model
from gpt2_jax.config.keys import Config
from gpt2_jax.data import memory
from gpt2_jax.data.rows import Cells
from gpt2_jax.errors import UserError, notice
from gpt2_jax.training import trainer

_DATA = "The data in X and y"


def best_model(config: Config, rows: list[Cells], workdir: str | None) -> Model:
    """Trains on `rows`, in a temporary folder unless there is a `workdir`."""
    if workdir:
        return _trained(config, rows, lambda config: Path(workdir, _run_name(config)))
    with tempfile.TemporaryDirectory(prefix="gpt2_jax-") as folder:
        config = config.changed({"data.cache_dir": str(Path(folder, "cache"))})
        model = _trained(config, rows, lambda _: Path(folder, "run"))
    notice("That folder was temporary. The estimator holds the model, and its save() keeps it.")
    return model


def _run_name(config: Config) -> str:
    """By the rows and the settings, so that folds and a search's trials stay apart."""
    keys = config.flat() | {"data.train": Path(config.data.path).name}
    return f"{config.task.kind}-{hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:12]}"


def _trained(config: Config, rows: list[Cells], place: Callable[[Config], Path]) -> Model:
    file = memory.stored(rows, config.data)
    config = config.changed({"data.train": file})
    try:
        trainer.train(config, run := place(config))
    except UserError as error:  # the caller knows no such file
        error.args = (str(error).replace(f"{file}, line", f"{file}, row").replace(file, _DATA),)
        raise
    return Model._detached(run)
