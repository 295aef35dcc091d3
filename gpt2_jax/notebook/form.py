"""Turns the fields of the notebook's forms into the flags of `train`."""

import shlex
from collections.abc import Mapping

from gpt2_jax import cli, train
from gpt2_jax.errors import UserError

# Maps each field to its config key. A field that is empty or says "auto" is left to the preset.
KEYS = {
    "task": "task.kind",
    "column": "data.column",
    "label_column": "data.label_column",
    "template": "data.template",
    "documents": "data.documents",
    "encoding": "data.encoding",
    "epochs": "train.epochs",
    "steps": "train.steps",
    "learning_rate": "optimizer.learning_rate",
    "batch_size": "train.batch_size",
    "sequence_length": "data.seq_len",
    "lora_rank": "lora.rank",
}


def flags(fields: Mapping[str, object], more: str = "") -> list[str]:
    """Returns the fields as flags.

    `more` holds further flags as a shell takes them, so that any advice can be pasted in.
    """
    given = {KEYS[name]: x for name, x in fields.items() if str(x).strip() not in ("", "auto")}
    try:
        rest = shlex.split(more)
    except ValueError as error:
        raise UserError(f"MORE_FLAGS cannot be read: {error}. Check its quotes.") from None
    return [*(f"--config.{key}={value}" for key, value in given.items()), *rest]


def parsed(arguments: list[str]) -> cli.Flags:
    """Parses flags as `train` does.

    It names the preset `auto`, since otherwise a field that was once set could never be unset.
    """
    values = train.define_flags()
    cli.parse(values, ["train", "--config=auto", *arguments])
    return values
