"""Runs gpt2_jax and its peers in turn on the same work, each in a process of its own.

python -m tools.benchmarks.speed [--peer_python=PYTHON] [--simple_python=PYTHON] [--random_weights]

The peer's Python needs torch and transformers, and the other gpt-2-simple. On a GPU or TPU the
default part is `accelerator`, which --sizes, --batch, --length and --remat shape; on a CPU the
default parts are all the others.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile

from gpt2_jax.model.config import ModelConfig
from gpt2_jax.model.hardware import training_flops
from gpt2_jax.weights.releases import SIZES

LENGTH, NEW_TOKENS = 1024, 256
CPU_PARTS = [
    "train-124M",
    "train-774M",
    "simple",
    "e2e",
    "sst2",
    "lora",
    "generate",
    "llama",
    "ourselves",
    "loop",
    "batch",
]
Ways = dict[str, tuple[str, str, dict]]  # by each contender's name: who, the task, and its options


def shape_of(size: str) -> ModelConfig:
    """A size is a release's name, or LAYERSxHEADSxWIDTH for random weights."""
    if size in SIZES:
        return SIZES[size][1]
    if not (match := re.fullmatch(r"(\d+)x(\d+)x(\d+)", size)):
        sys.exit(f"There is no size {size}. Give {', '.join(SIZES)} or LAYERSxHEADSxWIDTH.")
    return ModelConfig(int(match[1]), int(match[2]), int(match[3]))


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.machine = self.call("ours", "machine")
        print(
            f"{self.machine['about']}: matrix products at "
            f"{self.machine['flops'] / 1e9:,.0f} GFLOP/s\n"
            f"Fused attention: {self.machine['attention']}\n"
        )
        print(
            "| work | who | a second (least to most) | ratio | utilisation | peak GiB | "
            "first step, s |"
        )
        print("|---|---|---|---|---|---|---|", flush=True)

    def call(self, who: str, task: str, **work) -> dict:
        python = {"ours": sys.executable, "peer": self.args.peer_python}.get(
            who, self.args.simple_python
        )
        side = f"tools.benchmarks.{'ours' if who == 'ours' else 'peers'}"
        if size := work.get("size"):
            released = size in SIZES and not self.args.random_weights
            hub = f"openai-community/{SIZES[size][0]}" if released else ""
            usual = {"shape": shape_of(size).to_record(), "length": LENGTH, "new": NEW_TOKENS}
            work = usual | {"hub": hub} | work
        done = subprocess.run(
            [python, "-m", side, task, json.dumps(work)], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{who} failed at {task} {work}:\n{done.stderr[-3000:]}")
        return json.loads(done.stdout.splitlines()[-1])

    def compare(self, title: str, contenders: Ways, **work) -> list[dict]:
        """The ratio is to the last contender. They take turns, since a machine's speed drifts."""
        results: dict[str, list[dict]] = {name: [] for name in contenders}
        for _ in range(self.args.rounds):
            for name, (who, task, own) in contenders.items():
                results[name].append(
                    self.call(who, task, **{"repeats": self.args.repeats} | work | own)
                )
        rates = {
            name: [run["tokens"] / seconds for run in runs for seconds in run["seconds"]]
            for name, runs in results.items()
        }
        base = statistics.median(list(rates.values())[-1])
        for name, runs in results.items():
            rate, flops = (
                statistics.median(rates[name]),
                training_flops(shape_of(work["size"]), work.get("length", LENGTH)),
            )
            use = f"{rate * flops / self.machine['flops']:.0%}" * title.startswith("train")
            print(
                f"| {title} | {name}{runs[0].get('how', '')} | "
                f"{rate:,.1f} ({min(rates[name]):,.1f} to "
                f"{max(rates[name]):,.1f}) | {rate / base:.2f} | {use} | "
                f"{max(run['peak_gib'] for run in runs):.1f} | {runs[0]['first']:.0f} |",
                flush=True,
            )
        return [runs[0] for runs in results.values()]

    def peer_at_its_best(self, task: str, **work) -> dict:
        return self.call("peer", "best", of=task, size="124M", **work)

    def cpu(self, parts: list[str]) -> None:
        full = {"memory.remat": "full"}
        best: dict = {}
        both: Ways
        ways: Ways
        work: dict
        for size in ("124M", "774M"):
            if f"train-{size}" in parts:
                best = best or self.peer_at_its_best("train", batch=1)
                both = {
                    "gpt2_jax": ("ours", "loop", {"config": full}),
                    "transformers": ("peer", "train", best),
                }
                self.compare(f"train {size}, every block recomputed", both, size=size, batch=1)
        if "simple" in parts and self.args.simple_python:
            both = {"gpt2_jax": ("ours", "loop", {}), "gpt-2-simple": ("simple", "simple", {})}
            self.compare("train 124M, defaults", both, size="124M", batch=1)
        for batch in (1, 8) if "generate" in parts else ():
            best = self.peer_at_its_best("generate", batch=batch, new=32)
            both = {
                "gpt2_jax": ("ours", "generate", {}),
                "transformers": ("peer", "generate", best),
            }
            self.compare(
                f"generate {batch} x {NEW_TOKENS} from 124M", both, size="124M", batch=batch
            )
        if "e2e" in parts and self.args.e2e:
            data = {"data.train": self.args.e2e, "data.prompt_column": "mr", "data.column": "ref"}
            best = best or self.peer_at_its_best("train", batch=1)
            both = {"gpt2_jax": ("ours", "examples", {}), "transformers": ("peer", "train", best)}
            self.compare("examples of E2E, 124M", both, size="124M", batch=32, data=data)
        if "sst2" in parts and self.args.sst2:
            data = {"data.train": self.args.sst2, "task.kind": "classify"}
            best = best or self.peer_at_its_best("train", batch=1)
            both = {
                "gpt2_jax": ("ours", "examples", {"config": {"optimizer.name": "adamw"}}),
                "transformers": ("peer", "train", best),
            }
            work = {"size": "124M", "batch": 32, "repeats": 3 * self.args.repeats, "data": data}
            self.compare("examples of SST-2, a classifier on 124M", both, **work)
        if "lora" in parts:
            best = best or self.peer_at_its_best("train", batch=1)
            ways = {
                "gpt2_jax, LoRA": ("ours", "loop", {"config": full | {"lora.rank": 8}}),
                "gpt2_jax, all weights": ("ours", "loop", {"config": full}),
                "peft": ("peer", "train", best | {"rank": 8}),
            }
            self.compare(
                "LoRA of rank 8 on 124M, every block recomputed", ways, size="124M", batch=1
            )
        if "llama" in parts and self.args.llama:
            self.against_llama()
        if "loop" in parts:
            ways = {"whole loop": ("ours", "loop", {}), "bare step": ("ours", "bare", {})}
            work = {"size": "2x2x64", "batch": 1, "length": 32, "repeats": 200}
            self.compare("two small blocks", ways, **work)
        if "ourselves" in parts:
            ways = {
                "layerwise step": ("ours", "bare", {"config": {"memory.step": "layerwise"}}),
                "whole loop": ("ours", "loop", {"config": full}),
                "standard step": ("ours", "bare", {"config": full}),
            }
            self.compare("train 124M, against the bare step", ways, size="124M", batch=1)
        if "batch" in parts:
            ways = {
                f"batch {n}": ("ours", "loop", {"batch": n, "repeats": r})
                for n, r in ((10, 1), (1, 3))
            }
            self.compare("train 124M, ten times the batch", ways, size="124M")

    def against_llama(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            convert = ["-m", "gpt2_jax.convert", "--model=124M", "--format=gguf", "--dtype=float32"]
            subprocess.run(
                [sys.executable, *convert, f"--output={folder}/gguf"],
                check=True,
                capture_output=True,
            )
            theirs = {
                "program": f"{self.args.llama}/llama-batched-bench",
                "gguf": f"{folder}/gguf/model.gguf",
            }
            both = {
                "gpt2_jax": ("ours", "generate", {"compute": "float32"}),
                "llama.cpp (float32)": ("peer", "llama", theirs),
            }
            for batch in (1, 8):
                title = f"generate {batch} x {NEW_TOKENS} from 124M"
                self.compare(title, both, size="124M", batch=batch)

    def accelerator(self) -> None:
        args, notes = self.args, []
        full = args.remat == "full"
        ways: Ways = {"gpt2_jax": ("ours", "loop", {"config": {"memory.remat": args.remat}})}
        if args.peer_python and self.machine["platform"] != "tpu":
            theirs = {"precision": "half", "attention": "sdpa", "recompute": full}
            ways["transformers"] = ("peer", "train", theirs)
        for size in args.sizes:
            title = f"train {size}" + ", every block recomputed" * full
            ours, *_ = self.compare(title, ways, size=size, batch=args.batch, length=args.length)
            notes.append(
                f"{size}: planned {ours['planned_gib']:.2f} GiB, measured {ours['peak_gib']:.2f}"
            )
        print("", *notes, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*CPU_PARTS, "accelerator"])
    parser.add_argument("--peer_python", default=sys.executable, help="empty: no peer on a GPU")
    parser.add_argument("--simple_python", help="without it, gpt-2-simple is left out")
    parser.add_argument("--e2e", type=os.path.abspath, help="E2E's trainset.csv")
    parser.add_argument("--sst2", type=os.path.abspath, help="SST-2's train.tsv")
    parser.add_argument("--llama", type=os.path.abspath, help="the folder of llama.cpp's programs")
    parser.add_argument("--random_weights", action="store_true", help="needs no network")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each contender gets")
    parser.add_argument("--repeats", type=int, default=5, help="timed updates in a turn")
    parser.add_argument("--batch", type=int, default=8, help="on an accelerator")
    parser.add_argument("--length", type=int, default=LENGTH, help="on an accelerator")
    parser.add_argument(
        "--sizes", nargs="+", default=["774M", "1558M"], help="or LAYERSxHEADSxWIDTH"
    )
    parser.add_argument(
        "--remat",
        default="full",
        choices=["full", "auto"],
        help="auto: the peer recomputes nothing",
    )
    args = parser.parse_args()
    bench = Bench(args)
    parts = args.parts or (CPU_PARTS if bench.machine["platform"] == "cpu" else ["accelerator"])
    bench.cpu(parts)
    if "accelerator" in parts:
        bench.accelerator()


if __name__ == "__main__":
    main()
