"""How a checkpoint of one of our runs was trained, from the run's own files."""

from gpt2_jax.checkpoint import metrics, records
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.weights import card
from gpt2_jax.weights.source import Training

# The keys that decide the result and name no file, by their beginnings.
_SETTINGS = (
    *("optimizer.", "precision.", "lora.", "task.", "model.dropout", "data.seq_len"),
    *("train.batch_size", "train.seed", "train.embeddings", "train.top_layers"),
)


def of_run(run: RunFolder, record: records.Record, step: int) -> Training:
    config = record["resolved"]
    data = config.get("data.train") or ""
    return Training(
        base=card.public_name(config.get("model.source") or ""),
        data=", ".join(
            card.last_name(part) for part in ([data] if isinstance(data, str) else data)
        ),
        step=step,
        settings={key: value for key, value in config.items() if key.startswith(_SETTINGS)},
        losses=_losses(run, step),
    )


def _losses(run: RunFolder, step: int) -> dict[str, float]:
    """Returns the last loss of each kind up to `step`."""
    last = {
        kind: (row["step"], row[key])
        for row in metrics.read_rows(run, step)
        for key, kind in [("loss", "training"), ("val_loss", "validation")]
        if row.get(key) is not None
    }
    return {f"{kind}, at update {at:,}": loss for kind, (at, loss) in sorted(last.items())}
