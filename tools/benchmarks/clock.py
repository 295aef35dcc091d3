"""How the two sides of tools/benchmarks/speed.py time themselves and answer. Import it first."""

import itertools
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable

BEGAN = time.perf_counter()


class Enough(Exception):
    """Ends a loop that is not ours to end."""


class Clock:
    """Call `tick` as each piece of work ends. The first holds the start-up, and is not counted."""

    def __init__(self, repeats: int) -> None:
        self.repeats, self.ticks = repeats, []

    def tick(self, *_) -> None:
        self.ticks.append(time.perf_counter())
        if len(self.ticks) == self.repeats + 1:
            raise Enough

    def run(self, work: Callable[[], object]) -> None:
        while True:
            work()
            self.tick()


def resident_gib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (30 if sys.platform == "darwin" else 20)


def timed(task: Callable, work: dict, peak_gib: Callable[[], float] = resident_gib) -> dict:
    """`task(work, clock, facts)` runs until the clock stops it, and may add to the facts."""
    clock, facts = Clock(work["repeats"]), {"tokens": work["batch"] * work["length"]}
    try:
        task(work, clock, facts)
    except Enough:
        seconds = [end - start for start, end in itertools.pairwise(clock.ticks)]
        return facts | {"seconds": seconds, "first": clock.ticks[0] - BEGAN, "peak_gib": peak_gib()}
    raise RuntimeError("The work ended before the clock did.")


def answer(run: Callable[[str, dict], dict]) -> None:
    """Runs the task of the command line in a scratch folder."""
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print("\n" + json.dumps(run(sys.argv[1], json.loads(sys.argv[2]))))
