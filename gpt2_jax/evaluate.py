"""Scores a model on some data, and prints one JSON object.

python -m gpt2_jax.evaluate --model=runs/774m --data=held_out.txt
"""

import json

from absl import flags

from gpt2_jax import cli
from gpt2_jax.api import Model
from gpt2_jax.inference.tasks import READING
from gpt2_jax.weights.resolve import resolve


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string("model", "", "A size, a Hub id or a model's folder.", flag_values=values)
    flags.DEFINE_string("data", "", "A file, folder, glob or tfds:NAME.", flag_values=values)
    flags.DEFINE_string(
        "task", "perplexity", "perplexity, lambada or dialogue.", flag_values=values
    )
    flags.DEFINE_integer(
        "stride", None, "Tokens between windows; half the context by default.", flag_values=values
    )
    flags.DEFINE_integer("limit", None, "Take only the first so many examples.", flag_values=values)
    flags.DEFINE_string(
        "compute", "float32", "auto, float32, bfloat16 or float16.", flag_values=values
    )
    for name in READING:
        flags.DEFINE_string(name, None, f"As the config's data.{name}.", flag_values=values)
    return values


def main(values: flags.FlagValues) -> None:
    given = {name: values[name].value for name in ("task", "stride", "limit", *READING)}
    options = {name: value for name, value in given.items() if value is not None}
    print(json.dumps(Model(resolve(values.model), values.compute).evaluate(values.data, **options)))


if __name__ == "__main__":
    cli.run(main, define_flags(), __doc__)
