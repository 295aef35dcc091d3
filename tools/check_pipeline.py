"""Exports a classifier, and compares transformers' pipeline with `predict` on some rows.

python tools/check_pipeline.py runs/124m-train/best data/sst2/dev.tsv
"""

import argparse
import sys
import tempfile

import numpy as np
import transformers

import gpt2_jax
from gpt2_jax.data.labelled.reading import read_items
from gpt2_jax.weights.resolve import resolve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--limit", type=int)
    args = parser.parse_args()
    ours = gpt2_jax.load(args.model)
    if not (task := resolve(args.model).task):
        sys.exit(f"{args.model} is no classifier.")
    items = read_items(args.data, task)[: args.limit]
    found = np.asarray(ours.predict_proba([item.cells for item in items]))
    with tempfile.TemporaryDirectory() as folder:
        ours.save(folder, "huggingface")
        pipeline = transformers.pipeline("text-classification", model=folder)
        rows = pipeline([item.text for item in items], top_k=None, batch_size=8)
    scores = [{entry["label"]: entry["score"] for entry in row} for row in rows]
    expected = np.array([[row[str(label)] for label in ours.labels] for row in scores])
    same, error = (found.argmax(1) == expected.argmax(1)).sum(), np.abs(found - expected).max()
    print(f"{same} of {len(items)} labels agree. The probabilities differ by {error:.1e} at most.")
    sys.exit(int(same < len(items) or not error < 1e-3))


if __name__ == "__main__":
    main()
