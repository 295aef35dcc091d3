"""The benchmark for accelerators, with simulated devices and a tiny model in their place."""

import re
import subprocess
import sys

import pytest

from tests import support

pytestmark = pytest.mark.slow


def test_the_accelerators_part_runs_beside_transformers_with_no_download(tmp_path):
    support.oracle("transformers")
    flags = "--parts=accelerator --sizes=1x1x8 --length=16 --batch=2 --repeats=2 --random_weights"
    env = {"JAX_NUM_CPU_DEVICES": "2", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "tools.benchmarks.speed", *flags.split()],
        env=support.environment(**env),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("2 x cpu")
    rows = re.findall(r"\| train 1x1x8.*? \| (\w+) .*? \| ([\d,.]+) \(.*? \| ([\d.]+)", done.stdout)
    (us, ours, ratio), (peer, theirs, _) = rows
    assert (us, peer) == ("gpt2_jax", "transformers")
    rates = [float(rate.replace(",", "")) for rate in (ours, theirs)]
    assert float(ratio) == pytest.approx(rates[0] / rates[1], rel=0.01, abs=0.01)
    assert re.search(r"1x1x8: planned [\d.]+ GiB, measured [\d.]+", done.stdout)
