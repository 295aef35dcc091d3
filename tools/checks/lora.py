"""Tunes a model on E2E with adapters and with all its weights, and compares the held-out losses.

python -m tools.checks.lora e2e-dataset.zip [--model=124M] [--steps=300]

Both get the same batches of 16 examples, AdamW and its default rate. Exits 1 unless rank 8 gains
1.0, ends within 0.1 of all weights, and has a checkpoint under 20 MB.
"""

import argparse
import json
import sys
import tempfile
import zipfile
from pathlib import Path

from gpt2_jax import config as config_lib
from gpt2_jax.training import trainer


def tuned(run: Path, settings: dict[str, object]) -> tuple[float, float, float]:
    """The held-out loss before and after, and the last checkpoint's megabytes."""
    trainer.train(config_lib.load("auto").changed(settings), run)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    files = (run / "checkpoints" / str(rows[-1]["step"])).rglob("*")
    size = sum(file.stat().st_size for file in files if file.is_file())
    return rows[0]["start_val_loss"], rows[-1]["val_loss"], size / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--model", default="124M")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--optimizer", default="adamw")
    args = parser.parse_args()
    print("| trained | held-out loss before | after | checkpoint, MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(args.archive) as archive:
        settings = {
            "model.source": args.model,
            "data.train": archive.extract("e2e-dataset/trainset.csv", folder),
            "data.validation": archive.extract("e2e-dataset/devset.csv", folder),
            "data.prompt_column": "mr",
            "data.column": "ref",
            "train.steps": args.steps,
            "train.batch_size": 16,
            "train.eval_every": args.steps,
            "train.eval_sequences": 256,
            "train.sample_every": 0,
            "train.save_every": 0,
            "optimizer.name": args.optimizer,
        }
        results = []
        for name, rank in (("rank 8", 8), ("all weights", 0)):
            results.append(tuned(Path(folder, name), settings | {"lora.rank": rank}))
            print("| {} | {:.3f} | {:.3f} | {:.1f} |".format(name, *results[-1]), flush=True)
    (before, after, megabytes), (_, full, _) = results
    sys.exit(not (before - after >= 1 and after - full <= 0.1 and megabytes < 20))


if __name__ == "__main__":
    main()
