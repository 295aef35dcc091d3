"""How many updates Muon needs to reach AdamW's last held-out loss, from scratch.

python -m tools.benchmarks.muon TEXT [TEXT ...]

Each gets three rates on the same batches, with the same warm-up and a constant rate after it. So a
run's loss at any update is that of a run which ends there.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import gpt2_jax
from gpt2_jax import config as config_lib

RATES = {"adamw": (1e-3, 3e-3, 1e-2), "muon": (1e-3, 3e-3, 1e-2)}
SETTINGS: dict = {
    "model.n_layer": 3,
    "model.n_head": 2,
    "model.n_embd": 96,
    "model.n_ctx": 64,
    "model.tokenizer": "train",
    "model.vocab_size": 512,
    "data.seq_len": 64,
    "data.examples": False,
    "data.holdout": "end",
    "data.validation_fraction": 0.02,
    "train.batch_size": 32,
    "train.steps": 500,
    "train.eval_every": 25,
    "train.eval_sequences": 128,
    "train.sample_every": 0,
    "train.save_every": 0,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 30,
}


def curve(folder: Path, name: str, rate: float) -> dict[int, float]:
    own = {"data.train": folder / "texts", "optimizer.name": name, "optimizer.learning_rate": rate}
    run = folder / f"{name}-{rate}"
    gpt2_jax.finetune(config_lib.load("scratch").changed(SETTINGS | own), run)
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row["val_loss"] for row in rows if "val_loss" in row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "texts").mkdir()
        for text in parser.parse_args().texts:
            shutil.copy(text, Path(name) / "texts")
        curves = {(o, r): curve(Path(name), o, r) for o, rates in RATES.items() for r in rates}
    steps = SETTINGS["train.steps"]
    aim = min(curves["adamw", rate][steps] for rate in RATES["adamw"])
    print("| optimizer | rate | last held-out loss | updates to AdamW's best |\n|---|---|---|---|")
    for (optimizer, rate), losses in curves.items():
        reached = next((step for step, loss in losses.items() if loss <= aim), "")
        print(f"| {optimizer} | {rate:g} | {losses[steps]:.3f} | {reached} |")


if __name__ == "__main__":
    main()
