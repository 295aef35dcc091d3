"""Fine-tunes a GPT-2, or resumes the run in --workdir.

python -m gpt2_jax.train --config=774m --config.data.train=poems.txt
"""

import os

from absl import flags

from gpt2_jax import cli, hosts
from gpt2_jax.errors import UserError
from gpt2_jax.run import trainer


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    cli.define_config(values)
    flags.DEFINE_string(
        "workdir", None, "The run folder; runs/<config name> by default.", flag_values=values
    )
    flags.DEFINE_bool(
        "allow_changes", False, "Resume although the data or training differs.", flag_values=values
    )
    flags.DEFINE_bool(
        "check_dataset",
        False,
        "Show the data's counts and a batch; do not train.",
        flag_values=values,
    )
    flags.DEFINE_integer(
        "step",
        None,
        "The batch to show; the run's next by default.",
        lower_bound=1,
        flag_values=values,
    )
    flags.DEFINE_bool(
        "distributed",
        False,
        "Find the other hosts of a TPU pod or a Slurm job.",
        flag_values=values,
    )
    return values


def main(values: flags.FlagValues) -> None:
    if values.check_dataset:
        print(trainer.describe_dataset(values.config, values.workdir, values.step))
        return
    if values.step:
        raise UserError(
            "--step goes with --check_dataset. The run's length is --config.train.steps."
        )
    hosts.join(automatically=values.distributed)
    trainer.train(values.config, values.workdir, values.allow_changes, abort=os._exit)


if __name__ == "__main__":
    cli.run(main, define_flags(), __doc__)
