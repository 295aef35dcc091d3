"""Writes a model as a self-contained folder in another format.

gpt2-jax convert --model=runs/poems --format=huggingface --output=poems
gpt2-jax convert --model=runs/poems --format=gguf --dtype=q8_0 --output=poems-gguf
"""

import signal
import sys
from pathlib import Path
from typing import NoReturn

from absl import flags

from gpt2_jax import cli
from gpt2_jax.errors import UserError


def define_flags() -> cli.Flags:
    values = cli.Flags()
    cli.define_model(values)
    text = "What to write: huggingface, gguf, openai, orbax, or peft for a LoRA run's adapter."
    flags.DEFINE_string("format", None, text, flag_values=values)
    cli.define_path(values, "output", None, "The folder to create.")
    text = (
        "float32, bfloat16 or float16; for gguf, float32, float16 or q8_0. By default no "
        "precision is lost. openai is always float32."
    )
    flags.DEFINE_string("dtype", None, text, flag_values=values)
    text = "Replace the output folder and all that is in it."
    flags.DEFINE_bool("overwrite", False, text, flag_values=values)
    return values


def convert(values: cli.Flags) -> None:
    if missing := [f"--{name}" for name in ("model", "format", "output") if not values[name].value]:
        raise UserError(f"Give {' and '.join(missing)}. See --help.")
    from gpt2_jax.weights.export import check_format, export

    # Ending by an exception removes the unfinished folder, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    format, dtype = values.format.lower(), values.dtype.lower() if values.dtype else None
    check_format(format, dtype)
    output = Path(values.output)
    export(cli.source(values), output, format, dtype, values.overwrite)
    print(output)


def main() -> NoReturn:
    cli.run(convert, define_flags(), __doc__)


if __name__ == "__main__":
    main()
