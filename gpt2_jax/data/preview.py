"""What `train --check_dataset` prints."""

import itertools

from gpt2_jax.data.dataset import Batch, Dataset
from gpt2_jax.tokenizer import Tokenizer

MASKED_OPEN, MASKED_CLOSE = "[[", "]]"


def describe(
    dataset: Dataset, tokenizer: Tokenizer, step: int, batch_size: int, seed: int, steps: int
) -> str:
    """The counts of a run of `steps` updates, and the text of one step's batch."""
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
    if train.masked:
        lines.append(f"Text inside {MASKED_OPEN} {MASKED_CLOSE} does not count in the loss.")
    batch = train.batch(step, batch_size, seed)
    for row in range(batch_size):
        counted = int(batch.weights[row].sum())
        lines += ["", f"--- Row {row + 1}: {counted:,} tokens count ---"]
        lines.append(_row_text(batch, row, tokenizer, train.masked))
    return "\n".join(lines)


def _row_text(batch: Batch, row: int, tokenizer: Tokenizer, masked: bool) -> str:
    """A row's first input and its targets, without padding, and with masked parts marked."""
    ids = [int(batch.inputs[row, 0]), *batch.targets[row].tolist()]
    counts = (batch.weights[row] > 0).tolist()
    counts.insert(0, not masked)  # the first token is no target, which only matters beside a mask
    while counts and not counts[-1]:
        counts.pop()
    pieces = []
    for counted, run in itertools.groupby(zip(counts, ids, strict=False), lambda pair: pair[0]):
        text = tokenizer.decode([token for _, token in run])
        pieces.append(text if counted else f"{MASKED_OPEN}{text}{MASKED_CLOSE}")
    return "".join(pieces)
