"""Kills real runs at random moments, and compares them with undisturbed ones, bit for bit.

python tools/kill_test.py --kills=50

Each step kind gets that many SIGKILLs, with dropout, bfloat16 weights and a backup.
"""

import argparse
import collections
import json
import pydoc_data.topics
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpt2_jax import tokenizer
from gpt2_jax.storage import checkpoint
from gpt2_jax.storage.run_folder import RunFolder

UPDATES_A_KILL = 7
STEP_KINDS = ["standard", "layerwise"]


def command(folder: Path, name: str, step_kind: str, steps: int) -> list[str]:
    settings = {
        "model.n_layer": 2,
        "model.n_head": 2,
        "model.n_embd": 128,
        "model.tokenizer": folder / "tokenizer",
        "model.dropout": 0.1,
        "data.seq_len": 32,
        "data.cache_dir": folder / f"{name}-tokens",
        "train.steps": steps,
        "train.batch_size": 4,
        "train.micro_batch_size": 2,
        "train.save_every": 3,
        "train.eval_every": 5,
        "train.eval_sequences": 2,
        "train.sample_every": 0,
        "train.backup_dir": folder / f"{name}-mirror",
        "memory.step": step_kind,
        "precision.weights": "bfloat16",
    }
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    return [
        sys.executable,
        "-m",
        "gpt2_jax.train",
        "--config=scratch",
        f"--workdir={folder / name}",
        *flags,
    ]


def changed_since(path: Path, moment: float) -> bool:
    """An earlier kill's leftovers are older."""
    try:
        return path.stat().st_mtime >= moment
    except FileNotFoundError:
        return False


def phases(folder: Path, began: float) -> set[str]:
    """What the disturbed run is doing, as its folders show."""
    if not changed_since(folder / "killed/metrics.jsonl", began):
        return {"start-up"}
    busy = {"save": "killed/checkpoints/*tmp*", "backup": "killed-mirror/checkpoints/.*"}
    return {"training"} | {
        phase
        for phase, pattern in busy.items()
        if any(changed_since(path, began) for path in folder.glob(pattern))
    }


def updates(folder: Path) -> int:
    metrics = folder / "killed/metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def kill_once(folder: Path, line: list[str], rng: random.Random, start_up: float) -> list[str]:
    wanted, began = rng.choice(["start-up", "training", "save", "backup"]), time.time()
    # The run must get further each time, or every kill could land in its first save.
    goal = 0 if wanted == "start-up" else updates(folder) + rng.randint(1, 3)
    with subprocess.Popen(
        line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as run:
        while run.poll() is None and (
            updates(folder) < goal or wanted not in phases(folder, began)
        ):
            time.sleep(0.002)
        time.sleep(rng.uniform(0, {"start-up": start_up, "training": 0.3}.get(wanted, 0.05)))
        during = phases(folder, began)
        if run.poll() is not None:
            sys.exit(f"The run ended by itself, with {run.returncode}:\n{run.communicate()[1]}")
        run.kill()
    return sorted(during - {"training"} or during)


def outcome(path: Path) -> tuple:
    run = RunFolder(path)
    rows = [json.loads(line) for line in run.metrics.read_text().splitlines()]
    last = run.checkpoint(run.steps()[0])
    tensors = checkpoint.manifest(last)["tensors"]
    stored = [
        checkpoint.read(last, item, name).tobytes()
        for item in tensors
        for name in sorted(tensors[item])
    ]
    return [(row["step"], row["loss"], row.get("val_loss")) for row in rows], stored


def trial(folder: Path, step_kind: str, kills: int, rng: random.Random) -> None:
    steps, began = UPDATES_A_KILL * kills + 30, time.time()
    subprocess.run(command(folder, "calm", step_kind, steps), check=True, capture_output=True)
    start_up = min((folder / "calm/run.json").stat().st_mtime - began, 8)
    line, hits = command(folder, "killed", step_kind, steps), collections.Counter()
    for _ in range(kills):
        hits.update(kill_once(folder, line, rng, start_up))
    reached = updates(folder)
    subprocess.run(line, check=True, capture_output=True)
    if (
        not outcome(folder / "calm")
        == outcome(folder / "killed")
        == outcome(folder / "killed-mirror")
    ):
        sys.exit(f"{step_kind}: the runs differ")
    if damaged := list(folder.glob("killed*/damaged/*")):
        sys.exit(f"{step_kind}: a kill left a damaged checkpoint: {damaged}")
    print(
        f"{step_kind}: identical over {steps} updates after {kills} kills, "
        f"the last at update {reached}, during {dict(hits)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--step", choices=STEP_KINDS, help="both, if not given")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    files = tokenizer.train_sentencepiece(list(pydoc_data.topics.topics.values())[:20], 400).files()
    for step_kind in [args.step] if args.step else STEP_KINDS:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tokenizer").mkdir()
            for name, content in files.items():
                Path(folder, "tokenizer", name).write_bytes(content)
            trial(Path(folder), step_kind, args.kills, rng)


if __name__ == "__main__":
    main()
