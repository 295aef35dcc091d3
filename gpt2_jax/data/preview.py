"""Builds the report that `train --check_dataset` prints."""

from gpt2_jax.data.dataset import Dataset, Split
from gpt2_jax.data.mixture import Mixture
from gpt2_jax.tokenizer import Tokenizer


def describe(
    dataset: Dataset, tokenizer: Tokenizer, step: int, batch_size: int, seed: int, steps: int
) -> str:
    """Returns the data's counts for a run of `steps` updates, and one step's batch as text."""
    train, held_out = dataset.train, dataset.validation
    passes = batch_size / train.sequences
    lines = [
        f"Files: {dataset.files:,}",
        f"Documents: {dataset.documents:,}",
        f"Training tokens: {train.tokens:,}, in {train.sequences:,} sequences",
        f"Held-out tokens: {held_out.tokens if held_out else 0:,}",
        f"Passes: {steps * passes:,.2f}, in {steps:,} steps of {batch_size:,} sequences",
        "",
        f"The batch of step {step:,}, in pass {(step - 1) * batch_size // train.sequences + 1:,}.",
    ]
    if isinstance(train, Split | Mixture) and train.masked:
        lines.append("Text inside [[ ]] does not count in the loss.")
    if dataset.task and dataset.task.labels:
        lines.append(f"Labels: {', '.join(map(str, dataset.task.labels))}")
    for row, index in enumerate(train.drawn(step, batch_size, seed), 1):
        counted = ""
        if isinstance(train, Split | Mixture):
            counted = f": {train.sequence(index, fill=True)[1][1:].sum():,} tokens count"
        lines += ["", f"--- Row {row}{counted} ---", train.shown(index, tokenizer)]
    return "\n".join(lines)
