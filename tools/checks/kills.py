"""Kills real runs at random moments, and compares them with undisturbed ones, bit for bit.

python -m tools.checks.kills --kills=50 [--lora] [--prefer]

Each step kind gets that many SIGKILLs, with dropout, bfloat16 weights and a backup. --lora trains
adapters and an added token's row, and --prefer learns from pairs.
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
from gpt2_jax.checkpoint import checkpoint
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.weights.export import export
from gpt2_jax.weights.placement import random_source

UPDATES_A_KILL = 7
STEP_KINDS = ["standard", "layerwise"]


def prepared(folder: Path, lora: bool, prefer: bool) -> dict[str, object]:
    """Writes the run's inputs, and returns the settings that name them."""
    texts = list(pydoc_data.topics.topics.values())[:20]
    vocabulary = tokenizer.train_sentencepiece(texts, 400)
    (folder / "tokenizer").mkdir()
    for name, content in vocabulary.files().items():
        (folder / "tokenizer" / name).write_bytes(content)
    settings: dict[str, object] = {}
    if lora or prefer:
        shape = ModelConfig(2, 2, 128, 64, vocabulary.vocab_size)
        export(random_source(shape, vocabulary, 0), folder / "base", "orbax")
        settings |= {"model.source": folder / "base", "model.tokenizer": ""}
    if lora:
        settings |= {"lora.rank": 4, "model.added_tokens": ("expression",)}
    if prefer:
        words, rng = [x for x in " ".join(texts).split() if x.isalpha()], random.Random(0)
        with open(folder / "pairs.jsonl", "w", encoding="utf-8") as file:
            for _ in range(200):
                row = {x: " ".join(rng.sample(words, 3)) for x in ("prompt", "chosen", "rejected")}
                print(json.dumps(row), file=file)
        settings |= {"task.kind": "prefer", "data.train": folder / "pairs.jsonl"}
        settings |= {"data.seq_len": 64}
    return settings


def command(folder: Path, name: str, steps: int, changes: dict[str, object]) -> list[str]:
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
        "precision.weights": "bfloat16",
    }
    flags = [f"--config.{key}={value}" for key, value in (settings | changes).items()]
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


def trial(folder: Path, changes: dict[str, object], kills: int, rng: random.Random) -> None:
    step_kind = changes["memory.step"]
    steps, began = UPDATES_A_KILL * kills + 30, time.time()
    subprocess.run(command(folder, "calm", steps, changes), check=True, capture_output=True)
    start_up = min((folder / "calm/run.json").stat().st_mtime - began, 8)
    line, hits = command(folder, "killed", steps, changes), collections.Counter()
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
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--prefer", action="store_true")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    for step_kind in [args.step] if args.step else STEP_KINDS:
        with tempfile.TemporaryDirectory() as folder:
            changes = prepared(Path(folder), args.lora, args.prefer) | {"memory.step": step_kind}
            trial(Path(folder), changes, args.kills, rng)


if __name__ == "__main__":
    main()
