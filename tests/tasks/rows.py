"""Small labelled tables that a tiny model can learn."""

import json
import random

from gpt2_jax import config as config_lib
from gpt2_jax.config.keys import Config
from gpt2_jax.data.labelled.reading import each_item
from gpt2_jax.tasks import head_kind, kinds

WORDS = ["a", "of", "it", "we", "up"]


def row(kind, rng):
    words, mark = rng.choices(WORDS, k=rng.randint(1, 3)), rng.choice("xyz")
    text = " ".join([*words, mark])
    if kind == "tag":  # only the next word shows what a word is
        start = len(text) - len(words[-1]) - 2
        spans = [{"start": start, "end": len(text) - 2, "label": "ex" if mark == "x" else "other"}]
        return {"text": text, "spans": spans}
    if kind == "choose":
        wrong = rng.choices(["no", "nope", "nah"], k=rng.randint(1, 2))
        return {"text": text, "candidates": [*wrong, "yes"], "label": len(wrong)}
    labels = {
        "classify": {"x": "ex", "y": "why", "z": "why"}[mark],
        "multilabel": {"x": [1, 2], "y": [2], "z": []}[mark],
        "regress": 100.0 + 10 * "xyz".index(mark),
    }
    return {"text": text, "label": labels[kind]}


def written(file, rows):
    file.write_text("".join(json.dumps(one) + "\n" for one in rows))
    return file


def table(folder, kind, count=120):
    rng = random.Random(0)
    return written(folder / f"{kind}.jsonl", (row(kind, rng) for _ in range(count)))


def opened(file, kind, tokenizer, start=None, **keys):
    changes = {"task.kind": kind, "data.train": str(file), "data.seq_len": 32}
    changes |= {"data.examples": False, "data.holdout": "end", "data.validation_fraction": 0.05}
    changes |= {f"data.{name}": value for name, value in keys.items()}
    config = config_lib.checked(Config().changed(changes))
    return kinds.of(config).open(config, tokenizer, start)


def read_items(source, task, data=None, labels_needed=False):
    return list(each_item(head_kind.of(task), source, task, data, labels_needed))


def split_of(items, task, tokenizer, seq_len):
    return head_kind.of(task).split(items, task, tokenizer, seq_len)


def objective_for(task, split, lm_weight=0.0, balanced=False):
    return head_kind.of(task).loss(task, split, lm_weight, balanced)
