"""Prints each preset's peak memory and ceiling on utilisation, by the GPU compiler.

GPT2_JAX_TEST_DATA=FOLDER python -m tools.benchmarks.gpu_table [PRESET:DEVICE[:KEY=VALUE] ...]

Needs the `cuda` extra, but no GPU. The ceiling comes from `gpu_roofline.py` in that folder, which
charges each compiled kernel the longer of its arithmetic and its memory traffic, plus a launch.
"""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from gpt2_jax import config
from gpt2_jax.planning import starting_point

CASES = [
    *(f"{preset}:{device}" for preset in ("774m", "1558m") for device in ("t4", "a100", "h100")),
    "1558m:t4:train.batch_size=1",
    "774m:t4-2",
    "1558m:t4-2",
    "774m:l4:model.attention=xla",
    "neo-2.7b:t4",
]
COLUMNS = ["Preset", "Device", "Changed", "Chosen", "Peak GiB", "Of", "Host GiB", "Ceiling"]


def row(case: str, ceiling: Callable[..., float], file: Path) -> list[str]:
    preset, device, *changes = case.split(":")
    line = [sys.executable, "-m", "gpt2_jax.plan", f"--config={preset}", f"--device={device}"]
    line += ["--json", f"--hlo={file}", *(f"--config.{change}" for change in changes)]
    began = os.times()
    result = subprocess.run(line, capture_output=True, encoding="utf-8")
    if result.returncode:
        sys.exit(f"{case}: {result.stderr}")
    seconds = sum(os.times()[2:4]) - sum(began[2:4])
    plan, utilisation = json.loads(result.stdout), ""
    if device != "t4-2":  # the script knows nothing of the link between two cards
        shape = starting_point.expected_shape(config.load(preset))
        tokens, length = plan["batch_size"] * plan["seq_len"], plan["seq_len"]
        found = ceiling(file.read_text(), device, shape.n_layer, shape.n_embd, tokens, length)
        utilisation = f"{found:.1%}"
    chosen = "{passes} × {micro_batch_size} rows, remat {remat}".format(**plan)
    chosen += f", one block input in {plan['keep_every']}" * (plan["keep_every"] > 1)
    sizes = [f"{plan['peak_gib']:.2f}", f"{plan['limit_gib']:.2f}", f"{plan['host_gib']:.1f}"]
    changed = ", ".join(f"`{change}`" for change in changes)
    return [f"`{preset}`", device, changed, chosen, *sizes, utilisation, f"{seconds:.0f}"]


def main() -> None:
    script = Path(os.environ.get("GPT2_JAX_TEST_DATA", ""), "gpu_roofline.py")
    if "GPT2_JAX_TEST_DATA" not in os.environ or not script.is_file():
        sys.exit("Set GPT2_JAX_TEST_DATA to the folder that holds gpu_roofline.py.")
    ceiling = runpy.run_path(str(script))["ceiling"]
    print("|", " | ".join([*COLUMNS, "CPU seconds to plan"]), "|")
    print("|---" * (len(COLUMNS) + 1) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for case in sys.argv[1:] or CASES:
            print("|", " | ".join(row(case, ceiling, Path(folder, "step.txt"))), "|", flush=True)


if __name__ == "__main__":
    main()
