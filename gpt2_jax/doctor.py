"""Checks this machine in about a minute, with no download.

gpt2-jax doctor

Paste what it prints into a bug report. It exits 1 if something that a run needs is broken.
"""

import json
import sys

from absl import flags

from gpt2_jax import cli
from gpt2_jax.errors import notice


def define_flags() -> cli.Flags:
    values = cli.Flags()
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    cli.define_distributed(values)
    return values


def main(values: cli.Flags) -> None:
    notice("Checking this machine; it takes about a minute.")
    from gpt2_jax.training import checkup

    report = checkup.examine()
    print(json.dumps(report, allow_nan=False) if values.json else checkup.text(report))
    if not report["ok"]:
        sys.exit(1)


if __name__ == "__main__":
    cli.run(main, define_flags(), __doc__)
