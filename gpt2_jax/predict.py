"""Writes each row with what a classifier, regressor, tagger or chooser makes of it.

gpt2-jax predict --model=runs/124m-reviews --data=new.csv --output=labelled.csv
"""

from absl import flags

from gpt2_jax import arguments, cli
from gpt2_jax.errors import UserError


def define_flags() -> cli.Flags:
    values = cli.Flags()
    cli.define_model(values)
    cli.define_data(values, "Rows as in training, or a text with one on each line.")
    cli.define_path(
        values, "output", "", "A .csv, .tsv, .jsonl or .json. Else JSON Lines are printed."
    )
    text = "auto, float32, bfloat16 or float16."
    flags.DEFINE_string("compute", "float32", text, flag_values=values)
    cli.define_distributed(values)
    return values


def main(values: cli.Flags) -> None:
    if not values.data:
        raise UserError("No data is named. Give the file, folder or glob with --data.")
    from gpt2_jax.api import Model

    model = Model(cli.source(values), values.compute)
    data = arguments.named_data(values.data)
    model._write_predicted(data, values.output, cli.reading_options(values))


if __name__ == "__main__":
    cli.run(main, define_flags(), __doc__, needs_reader=True)
