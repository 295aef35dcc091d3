"""Runs `train --model=124M --data=FILE` on four small corpora, and reports what came of each.

python -m tools.checks.auto DATA_FOLDER WORK_FOLDER [--only=rows,chats] [--config.KEY=VALUE ...]

DATA_FOLDER holds the public test data. Each run must end within 30 minutes, with a best held-out
loss at least 0.3 below the start's; otherwise the exit code is 1. Read the samples yourself.
"""

import argparse
import csv
import gzip
import io
import json
import random
import subprocess
import sys
import time
import zipfile
from pathlib import Path

MOST_MINUTES, LEAST_GAIN = 30, 0.3


def rows(data: Path, work: Path) -> Path:
    """300 one-line descriptions of restaurants."""
    with zipfile.ZipFile(data / "e2e/e2e-dataset.zip") as archive:
        table = archive.read("e2e-dataset/trainset.csv").decode()
    texts = sorted({row["ref"] for row in csv.DictReader(io.StringIO(table))})
    short = random.Random(0).sample([text for text in texts if len(text) < 100], 300)
    with open(file := work / "rows.csv", "w", encoding="utf-8", newline="") as output:
        csv.writer(output).writerows([text] for text in ["text", *short])
    return file


def alpaca(data: Path, work: Path) -> Path:
    found = json.loads((data / "preference/instruction-data-with-preference.json").read_bytes())
    kept = [{key: row[key] for key in ("instruction", "input", "output")} for row in found[:1000]]
    (file := work / "alpaca.json").write_text(json.dumps(kept))
    return file


def chats(data: Path, work: Path) -> Path:
    found = json.loads(
        gzip.decompress((data / "personachat/personachat_derived.json.gz").read_bytes())
    )
    lines = []
    for entry in found["train"][:200]:
        last = entry["utterances"][-1]
        turns = zip(
            ["user", "assistant"] * 99, last["history"] + last["candidates"][-1:], strict=False
        )
        messages = [
            {"role": role, "content": text} for role, text in turns if "SILENCE" not in text
        ]
        lines.append(json.dumps({"messages": messages}) + "\n")
    (file := work / "chats.jsonl").write_text("".join(lines))
    return file


def text(data: Path, work: Path) -> Path:
    (file := work / "text.txt").write_bytes((data / "tinyshakespeare.txt").read_bytes()[:50_000])
    return file


def check(corpus: Path, flags: list[str]) -> bool:
    run, began = corpus.with_name(f"run-{corpus.stem}"), time.monotonic()
    command = [sys.executable, "-m", "gpt2_jax.train", "--model=124M", f"--data={corpus}"]
    subprocess.run(
        [*command, f"--workdir={run}", "--restart", *flags], check=True, stdout=sys.stderr
    )
    minutes = (time.monotonic() - began) / 60
    record = json.loads((run / "run.json").read_text())
    chosen = [key for key, value in record["asked"].items() if value is None] + ["train.steps"]
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    start = metrics[0]["start_val_loss"]
    best, step = min((row["val_loss"], row["step"]) for row in metrics if "val_loss" in row)
    passed = minutes <= MOST_MINUTES and best <= start - LEAST_GAIN
    print(f"## {corpus.name}: {'passed' if passed else 'FAILED'}")
    print(" ".join(f"{key}={record['resolved'][key]}" for key in chosen))
    print(
        f"{minutes:.1f} minutes; held-out loss {start:.3f} at the start, {best:.3f} at step {step}"
    )
    print(max((run / "samples").glob("*.txt")).read_text("utf-8"), end="\n\n", flush=True)
    return passed


def main() -> None:
    builders = {build.__name__: build for build in (rows, alpaca, chats, text)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", default=",".join(builders))
    options, flags = parser.parse_known_args()
    options.work.mkdir(parents=True, exist_ok=True)
    corpora = [builders[name](options.data, options.work) for name in options.only.split(",")]
    passed = [check(corpus, flags) for corpus in corpora]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
