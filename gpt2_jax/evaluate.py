"""Scores a model on some data, and prints one JSON object.

gpt2-jax evaluate --model=runs/774m --data=held_out.txt
"""

import json
from typing import Any

from absl import flags

from gpt2_jax import arguments, cli
from gpt2_jax.errors import notice

_TASKS = "perplexity, lambada, dialogue, hellaswag or exact_match. A head has its own task."


def define_flags() -> cli.Flags:
    values = cli.Flags()
    cli.define_model(values)
    cli.define_data(values)
    for define, name, default, text in [
        (flags.DEFINE_string, "task", "perplexity", _TASKS),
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
    cli.define_path(values, "output", None, "A table or JSON file, for a row on each example.")
    cli.define_distributed(values)
    return values


def main(values: cli.Flags) -> None:
    from gpt2_jax.api import Model

    options = {name: values[name].value for name in ("stride", "limit", "output")}
    options["task"] = values.task if values["task"].present else None
    model = Model(cli.source(values), values.compute)
    result = model.evaluate(
        arguments.named_data(values.data), **options, **cli.reading_options(values)
    )
    if "classes" in result:
        notice(_table(result["classes"]))
    print(json.dumps(result))


def _table(classes: list[dict[str, Any]]) -> str:
    # As JSON spells them, so that a label cannot steer the terminal.
    names = [json.dumps(str(row["label"])[:40], ensure_ascii=False)[1:-1] for row in classes]
    width = max(map(len, ["label", *names]))
    lines = [f"{'label':{width}}  precision  recall     f1  support"]
    figures = "{precision:11.3f}{recall:8.3f}{f1:7.3f}{support:9,}".format_map
    return "\n".join(
        lines + [x.ljust(width) + figures(row) for x, row in zip(names, classes, strict=True)]
    )


if __name__ == "__main__":
    cli.run(main, define_flags(), __doc__)
