"""Writes a model as a self-contained folder in another format.

python -m gpt2_jax.convert --model=runs/poems --format=huggingface --output=poems
"""

import signal
import sys
from pathlib import Path
from typing import NoReturn

from absl import flags

from gpt2_jax import cli
from gpt2_jax.weights.export import DTYPES, FORMATS, export
from gpt2_jax.weights.resolve import resolve


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string(
        "model",
        None,
        "A size such as 124M, a Hub id, or a model's folder, checkpoint or .tar.",
        flag_values=values,
        required=True,
    )
    flags.DEFINE_string(
        "tokenizer", None, "For a model that lacks one: its file or folder.", flag_values=values
    )
    flags.DEFINE_enum("format", None, FORMATS, "What to write.", flag_values=values, required=True)
    flags.DEFINE_string("output", None, "The folder to create.", flag_values=values, required=True)
    flags.DEFINE_enum(
        "dtype",
        None,
        list(DTYPES),
        "The precision to store; by default, that of the model. openai is always float32.",
        flag_values=values,
    )
    flags.DEFINE_bool(
        "overwrite", False, "Replace the output folder and all that is in it.", flag_values=values
    )
    return values


def convert(values: flags.FlagValues) -> None:
    output = Path(values.output)
    source = resolve(values.model, values.tokenizer)
    export(source, output, values.format, values.dtype, values.overwrite)
    print(output)


def main() -> NoReturn:
    # Ending by an exception removes the unfinished folder, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    cli.run(convert, define_flags(), __doc__)


if __name__ == "__main__":
    main()
