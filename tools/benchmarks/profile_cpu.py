"""Where one update's time goes on a CPU, by the kind of compiled operation.

python -m tools.benchmarks.profile_cpu [--size=124M] [--top=20]

The update is the benchmark's: one row of 1,024 tokens, with every block recomputed.
"""

import argparse
import collections
import contextlib
import re
import tempfile
from pathlib import Path

import jax

from gpt2_jax import runtime
from gpt2_jax.training import benchmark
from gpt2_jax.weights.releases import SIZES


def seconds_by_operation(trace: Path) -> collections.Counter[str]:
    seconds: collections.Counter[str] = collections.Counter()
    for plane in jax.profiler.ProfileData.from_file(str(trace)).planes:
        for event in (event for line in plane.lines for event in line.events):
            # A loop's time is that of the operations inside it.
            if "hlo_op" in dict(event.stats) and not event.name.startswith(("while", "call")):
                seconds[event.name] += event.duration_ns / 1e9
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="124M", choices=SIZES)
    parser.add_argument("--top", type=int, default=20)
    args = parser.parse_args()
    changes = {"memory.remat": "full", "train.batch_size": 1, "optimizer.name": "adafactor"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        runtime.start(Path("programs").resolve())
        config = benchmark.configured(Path.cwd(), SIZES[args.size][1], args.size, changes)
        updates = benchmark.updates(benchmark.planned(config))
        next(updates)
        with jax.profiler.trace("trace"):
            next(updates)
        seconds = seconds_by_operation(next(Path("trace").rglob("*.xplane.pb")))
    kinds: collections.Counter[str] = collections.Counter()
    for name, own in seconds.items():
        kinds[re.sub(r"[.\d]+$", "", name)] += own
    for table in (kinds, seconds):
        for name, own in table.most_common(args.top):
            print(f"{own:7.3f} s {own / seconds.total():6.1%}  {name}")
        print()


if __name__ == "__main__":
    main()
