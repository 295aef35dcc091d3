"""Tunes a model on instructions, then on preferences, and reports what came of the second stage.

python -m tools.checks.preferences PAIRS.json WORK_FOLDER [--model=124M] [--config.KEY=VALUE ...]

PAIRS.json is a list of Alpaca rows with `output`, `chosen` and `rejected`. Every seventh is held
out of both stages. Each stage is one epoch with the preset `auto`; further flags go to the second.
The exit code is 1 unless its last checkpoint ranks 70% of the held-out pairs right. Read the
samples yourself. A stage that is finished in WORK_FOLDER is not run again.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

LEAST_ACCURACY, SAMPLES = 0.7, 6


def command(name: str, *flags: str) -> float:
    """Returns its minutes."""
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "gpt2_jax", name, *flags], check=True, stdout=sys.stderr)
    return round((time.monotonic() - began) / 60, 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="124M")
    parser.add_argument("--rows", type=int, default=700, help="the first so many are used")
    parser.add_argument("--name", default="prefer", help="of the second stage's run folder")
    args, more = parser.parse_known_args()
    rows, work = json.loads(args.pairs.read_bytes())[: args.rows], args.work
    work.mkdir(parents=True, exist_ok=True)
    held = rows[::7]
    train = [row for number, row in enumerate(rows) if number % 7]
    for name, own in (("train", train), ("held", held)):
        (work / f"{name}.json").write_text(json.dumps(own))
    both = [f"--data={work}/train.json", f"--config.data.validation={work}/held.json"]
    both += ["--config.train.epochs=1", "--config.train.sample_every=0"]
    first, second = work / "instruct", work / args.name
    minutes = [command("train", f"--model={args.model}", f"--workdir={first}", *both)]
    both += [f"--config.train.eval_sequences={len(held)}", "--config.train.eval_every=1000000"]
    both += ["--config.task.kind=prefer", *more]
    minutes.append(command("train", f"--model={first}/last", f"--workdir={second}", *both))
    last = json.loads((second / "metrics.jsonl").read_text().splitlines()[-1])
    print(json.dumps({"minutes": minutes} | last))
    show(held[:SAMPLES], {"before": first / "last", "after": second / "last"})
    return int(last["val_accuracy"] < LEAST_ACCURACY)


def show(rows: list[dict[str, str]], runs: dict[str, Path]) -> None:
    import gpt2_jax

    prompts = [
        f"### Instruction:\n{row['instruction']}\n\n"
        + (f"### Input:\n{row['input']}\n\n" if row.get("input") else "")
        + "### Response:\n"
        for row in rows
    ]
    answers = {}
    for name, run in runs.items():
        model = gpt2_jax.load(run)
        answers[name] = model.generate(prompts, max_new_tokens=40, temperature=0)
    for number, row in enumerate(rows):
        print(f"\n{row['instruction']} {row.get('input', '')}")
        for name, own in answers.items():
            print(f"  {name}: {own[number].removeprefix(prompts[number])!r}")


if __name__ == "__main__":
    sys.exit(main())
