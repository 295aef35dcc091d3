"""Where one update's time goes on a CPU, by the kind of compiled operation.

python tools/profile_cpu.py [--size=124M] [--top=20]

The update is the benchmark's: one row of 1,024 tokens, with every block recomputed.
"""

import argparse
import collections
import contextlib
import re
import tempfile
from pathlib import Path

import benchmark_ours
import jax

from gpt2_jax import runtime
from gpt2_jax.weights.releases import SIZES


class Traced:
    """A clock for the benchmark's bare step, which traces the second update."""

    def __init__(self) -> None:
        self.updates = 0

    def tick(self) -> None:
        self.updates += 1
        if self.updates == 2:
            jax.profiler.stop_trace()
            raise StopIteration
        jax.profiler.start_trace("trace")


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
    work = {"size": args.size, "hub": True, "batch": 1, "config": {"memory.remat": "full"}}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        runtime.start(Path("programs").resolve())
        with contextlib.suppress(StopIteration):
            benchmark_ours.bare(work, Traced(), {})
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
