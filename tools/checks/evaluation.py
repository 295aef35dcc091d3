"""Scores 124M on LAMBADA and HellaSwag against published results, and on WikiText-2.

python -m tools.checks.evaluation FOLDER

The folder holds data/lambada_test.jsonl, data/wikitext2_test.txt and data/hellaswag/. Where no
result is published, transformers gives it.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import gpt2_jax

NAME = "openai-community/gpt2"
PUBLISHED = {"accuracy": 0.3256, "perplexity": 40.06}  # lm-evaluation-harness, issue 2159
HELLASWAG = {"accuracy": 0.2892, "accuracy_normalized": 0.3114}  # by lm-evaluation-harness
CHECKS = ("lambada", "wikitext", "hellaswag")


def their_perplexity(model, ids: list[int], stride: int, limit: int | None) -> float:
    total, scored = 0.0, 1
    for start in range(0, len(ids), stride)[:limit]:
        window = torch.tensor(ids[start : start + 1024])
        new = start + len(window) - scored
        if new > 0:
            logits = model(window[None], logits_to_keep=new + 1).logits[0, :-1]
            total += torch.nn.functional.cross_entropy(
                logits, window[-new:], reduction="sum"
            ).item()
            scored += new
    return math.exp(total / (scored - 1))


def their_lambada(model, encode, texts: list[str]) -> dict[str, float]:
    total, right = 0.0, 0
    for text in texts:
        ids, given = torch.tensor(encode(text)), len(encode(text.rpartition(" ")[0].rstrip()))
        logits = model(ids[None]).logits[0, given - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, ids[given:], reduction="sum").item()
        right += bool((logits.argmax(-1) == ids[given:]).all())
    return {"accuracy": right / len(texts), "perplexity": math.exp(total / len(texts))}


def hellaswag_agrees(ours, theirs, encode, folder: Path, limit: int | None) -> bool:
    """All of it is compared with the published result, and a slice ending by ending."""
    file = folder / "data/hellaswag/hellaswag_val_full.txt.bz2"
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "rows.jsonl")
        result = ours.evaluate(file, task="hellaswag", limit=limit, output=output)
        rows = list(map(json.loads, output.read_bytes().splitlines()))
    if not limit:
        return compare("HellaSwag", result, HELLASWAG, dict.fromkeys(HELLASWAG, 0.003))
    errors = []
    for row in rows:
        given = len(encode(row["context"]))
        for ending, score in zip(row["endings"], row["log_probabilities"], strict=True):
            ids = torch.tensor(encode(f"{row['context']} {ending}"))
            logits = theirs(ids[None]).logits[0, given - 1 : -1]
            loss = torch.nn.functional.cross_entropy(logits, ids[given:], reduction="sum")
            errors.append(abs(loss.item() + score))
    return compare("HellaSwag", result | {"error": max(errors)}, {"error": 0}, {"error": 1e-3})


def compare(name: str, ours: dict, expected: dict[str, float], within: dict[str, float]) -> bool:
    agrees = all(abs(ours[key] - value) <= within[key] for key, value in expected.items())
    print(
        f"{name} {'agrees' if agrees else 'DIFFERS'}: ours {ours}, expected {expected}", flush=True
    )
    return agrees


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--slice", action="store_true", help="a few examples, all by transformers")
    parser.add_argument("--stride", type=int, default=512)
    parser.add_argument("--windows", type=int, help="of WikiText-2; all, if not given")
    parser.add_argument("--only", choices=CHECKS)
    args = parser.parse_args()
    if args.stride >= 1024:
        parser.error("transformers' windows must overlap: give a --stride below 1024")
    ours, theirs = gpt2_jax.load(NAME), transformers.GPT2LMHeadModel.from_pretrained(NAME)
    encode = transformers.AutoTokenizer.from_pretrained(NAME).encode

    good, checks = True, [args.only] if args.only else CHECKS
    if "lambada" in checks:
        file, limit = args.folder / "data/lambada_test.jsonl", 12 if args.slice else None
        expected, within = PUBLISHED, {"accuracy": 0.002, "perplexity": 0.2}
        if args.slice:
            texts = [json.loads(line)["text"] for line in file.read_bytes().splitlines()[:limit]]
            expected = their_lambada(theirs, encode, texts)
        good &= compare(
            "LAMBADA", ours.evaluate(file, task="lambada", limit=limit), expected, within
        )
    if "wikitext" in checks:
        file, limit = args.folder / "data/wikitext2_test.txt", 2 if args.slice else args.windows
        value = their_perplexity(theirs, encode(file.read_text("utf-8")), args.stride, limit)
        result = ours.evaluate(file, stride=args.stride, limit=limit)
        good &= compare("WikiText-2", result, {"perplexity": value}, {"perplexity": value / 1000})
    if "hellaswag" in checks:
        good &= hellaswag_agrees(ours, theirs, encode, args.folder, 2 if args.slice else None)
    sys.exit(not good)


if __name__ == "__main__":
    main()
