"""How a checkpoint of one of our runs was trained, from the run's own files."""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any

from gpt2_jax.storage.run_folder import RunFolder
from gpt2_jax.weights import card
from gpt2_jax.weights.source import Training

# The keys that decide the result and name no file, by their beginnings.
_SETTINGS = (
    *("optimizer.", "precision.", "lora.", "task.", "model.dropout", "data.seq_len"),
    *("train.batch_size", "train.seed", "train.embeddings", "train.top_layers"),
)


def of_run(run: RunFolder, record: Mapping[str, Any], step: int) -> Training:
    config = record["resolved"]
    return Training(
        base=card.public_name(config.get("model.source") or ""),
        data=", ".join(card.last_name(part) for part in str(config.get("data.train")).split(",")),
        step=step,
        settings={key: value for key, value in config.items() if key.startswith(_SETTINGS)},
        losses=_losses(run, step),
    )


def _losses(run: RunFolder, step: int) -> dict[str, float]:
    """The last of each kind up to `step`. A damaged line costs the card a figure and no more."""
    lines = run.metrics.read_bytes().splitlines() if run.metrics.exists() else []
    last: dict[str, tuple[int, float]] = {}
    for line in lines:
        with contextlib.suppress(ValueError, TypeError, LookupError):
            row = json.loads(line)
            for key, kind in [("loss", "training"), ("val_loss", "validation")]:
                if key in row and row["step"] <= step and math.isfinite(row[key]):
                    last[kind] = (int(row["step"]), row[key])
    return {f"{kind}, at update {at:,}": loss for kind, (at, loss) in sorted(last.items())}
