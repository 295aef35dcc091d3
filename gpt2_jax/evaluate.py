"""Scores a model on some data, and prints one JSON object.

gpt2-jax evaluate --model=runs/774m --data=held_out.txt
"""

import json

from absl import flags

from gpt2_jax import cli


def define_flags() -> cli.Flags:
    values = cli.Flags()
    cli.define_model(values)
    cli.define_data(values)
    for define, name, default, text in [
        (flags.DEFINE_string, "task", "perplexity", "perplexity, lambada or dialogue."),
        (
            flags.DEFINE_integer,
            "stride",
            None,
            "Tokens between windows; half the context if unset.",
        ),
        (flags.DEFINE_integer, "limit", None, "Take only the first so many examples."),
        (flags.DEFINE_string, "compute", "float32", "auto, float32, bfloat16 or float16."),
    ]:
        define(name, default, text, flag_values=values)  # type: ignore[operator]
    cli.define_distributed(values)
    return values


def main(values: cli.Flags) -> None:
    from gpt2_jax.api import Model

    options = {name: values[name].value for name in ("task", "stride", "limit")}
    model = Model(cli.source(values), values.compute)
    print(json.dumps(model.evaluate(values.data, **options, **cli.reading_options(values))))


if __name__ == "__main__":
    cli.run(main, define_flags(), __doc__)
