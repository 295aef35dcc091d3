"""Says what a run would use and whether it fits. Needs no weights and no corpus.

gpt2-jax plan --model=774M --device=t4
gpt2-jax plan --config=1558m --device=v5e-1
"""

import json
import sys

from absl import flags

from gpt2_jax import cli
from gpt2_jax.errors import DoesNotFit, notice


def define_flags() -> cli.Flags:
    values = cli.Flags()
    cli.define_config(values)
    text = "The run folder, whose free room counts. Without --config, its run's settings are used."
    cli.define_path(values, "workdir", None, text)
    text = "t4, t4-2, l4, a100, h100, or a TPU such as v5e-1; by default those present."
    flags.DEFINE_string("device", None, text, flag_values=values)
    text = "A device's memory. Alone, it means a GPU."
    flags.DEFINE_float("memory_gib", None, text, flag_values=values)
    cli.define_path(values, "hlo", None, "A file for the chosen step, as compiled.")
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    cli.define_distributed(values)
    return values


def main(values: cli.Flags) -> None:
    from gpt2_jax.checkpoint.run_folder import RunFolder
    from gpt2_jax.planning import fit
    from gpt2_jax.training import resuming

    config, run = values.config, RunFolder(values.workdir)
    named, elsewhere = values["workdir"].present, values.device or values.memory_gib
    if named and run.exists() and run.has_saved():
        config = resuming.with_recorded_choices(config, run.record(), same_devices=False)
    # This machine's disk says nothing of one that is only named.
    workdir = values.workdir if named or not elsewhere else None
    fields = fit.check(config, values.device, values.memory_gib, values.hlo, workdir)
    if values.json:
        print(json.dumps(fields))
        notice(fit.verdict(fields))
    else:
        print(fit.summary(fields), fit.verdict(fields), sep="\n")
    if not fields["fits"]:
        sys.exit(DoesNotFit.exit_code)


if __name__ == "__main__":
    cli.run(main, define_flags(), __doc__)
