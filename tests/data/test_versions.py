"""What commit 6458e31 read right gives the same batches today, so that its runs resume exactly.

The recorded results are that commit's own.
"""

import contextlib
import gzip
import hashlib
import io
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from gpt2_jax.data.dataset import open_dataset
from gpt2_jax.data.templates import is_dialogue
from gpt2_jax.errors import UserError
from tests.data.helpers import byte_tokenizer, data_config, json_lines, write

RECORDED = Path(__file__).parents[1] / "fixtures/format1/reading.json"
LINES = [f"Line {i} of a poem, with é" for i in range(120)]
TEXT = "\n".join(LINES)
IDS = np.arange(900) % 257


def saved(save):
    save(out := io.BytesIO())
    return out.getvalue()


def parquet(**columns):
    return saved(lambda out: pyarrow.parquet.write_table(pyarrow.table(columns), out))


def talk(line, **last):
    turns = [("system", "I sing"), ("user", line), ("assistant", "Oh"), ("user", "And?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    return {"messages": [*messages, {"role": "assistant", "content": line[::-1], **last}]}


def persona(line, first):
    return {"personality": [line], "utterances": [{"history": [first], "candidates": ["a", line]}]}


# The files, the keys, and whether today's reading is the same.
CASES = {
    "text": ({"a.txt": TEXT}, {}, True),
    "lines": ({"a.txt.gz": gzip.compress(TEXT.encode())}, {"documents": "lines"}, True),
    "utf-16": ({"a.md": TEXT.encode("utf-16")}, {"encoding": "utf-16"}, True),
    "csv": ({"a.csv": "Poems\n\nid;Text\n" + "".join(f"1;{x}\n" for x in LINES)}, {}, True),
    "no header": ({"a.csv": TEXT.replace(",", "")}, {}, True),
    "tsv": ({"a.tsv": "a\tb\n" + "".join(f'"{x}" x\t1\n' for x in LINES)}, {"column": "a"}, True),
    "jsonl": ({"a.jsonl": json_lines({"n": 1.50, "text": x} for x in LINES)}, {}, True),
    "json": ({"a.json": json.dumps(LINES)}, {}, True),
    "json columns": ({"a.json": json.dumps({"text": dict(enumerate(LINES))})}, {}, True),
    "json wrapper": ({"a.json": json.dumps({"v": 1, "data": [{"b": x} for x in LINES]})}, {}, True),
    "parquet": ({"a.parquet": parquet(id=range(120), text=LINES)}, {}, True),
    "npz": ({"a.npz": saved(lambda out: np.savez(out, IDS[:200], IDS[300:]))}, {}, True),
    "bin": ({"a.bin": IDS.astype("<u2").tobytes()}, {}, True),
    "messages": ({"a.jsonl": json_lines(map(talk, LINES))}, {}, True),
    "prompts": (
        {"a.jsonl": json_lines({"q": x * (i % 3), "a": x} for i, x in enumerate(LINES))},
        {"prompt_column": "q"},
        True,
    ),
    "personachat": (
        {"a.json": json.dumps({"train": [persona(x, "__ SILENCE __") for x in LINES]})},
        {},
        True,
    ),
    "validation": (
        {"a.txt": TEXT, "b.txt": TEXT[::-1]},
        {"train": ".", "validation": "b.txt"},
        True,
    ),
    "alpaca with text": (
        {"a.jsonl": json_lines({"instruction": "Go", "output": "No", "text": x} for x in LINES)},
        {},
        True,
    ),
    "space": (
        {"a.jsonl": json_lines({"q": x + " ", "a": x} for x in LINES)},
        {"prompt_column": "q"},
        False,
    ),
    "weight": ({"a.jsonl": json_lines(talk(x, weight=0) for x in LINES)}, {}, False),
    "system": ({"a.jsonl": json_lines(talk(x) | {"system": "Be kind"} for x in LINES)}, {}, False),
    "silence": ({"a.json": json.dumps([persona(x, "__SILENCE__") for x in LINES])}, {}, False),
    "script": ({"a.js": "window.a = " + json.dumps([{"text": x} for x in LINES])}, {}, False),
    "wide ids": ({"a.bin": IDS.astype("<i4").tobytes()}, {}, False),
    "pointer": ({"a.txt": "version https://git-lfs.github.com/spec/v1\n" * 40}, {}, False),
    "column of text": ({"a.txt": TEXT}, {"column": "body"}, False),
    "data set": (
        {"README.md": "# Card", "train.csv": "text\n" + TEXT, "test.csv": "text\nHeld out"},
        {"train": "."},
        False,
    ),
    "nanogpt": (
        {"input.txt": TEXT, "train.bin": b"\1\0\2\0\3\0" * 99, "val.bin": b"\4\0\5\0\6\0"},
        {"train": "."},
        False,
    ),
    "new formats": (
        {"a.txt": TEXT, "b.npy": saved(lambda out: np.save(out, IDS))},
        {"train": "."},
        False,
    ),
}


def opened(name, folder):
    files, keys, _ = CASES[name]
    for file, content in files.items():
        write(folder / file, content)
    keys = {"train": next(iter(files)), "seq_len": 48} | keys
    keys |= {key: folder / keys[key] for key in ("train", "validation") if key in keys}
    return open_dataset(data_config(**keys), byte_tokenizer())


def result(dataset):
    held_out = dataset.validation
    batches = [*dataset.train.batch(1, 4, 3), *dataset.train.batch(5000, 4, 3)]
    batches += held_out.ordered(range(held_out.sequences))
    digest = hashlib.sha256(b"".join(array.tobytes() for array in batches)).hexdigest()
    counts = f"{dataset.train.tokens} {held_out.tokens} {dataset.documents}"
    return f"{counts} {dataset.fingerprint[:16]} {digest[:16]} {is_dialogue(dataset.template)}"


@pytest.mark.parametrize("name", [name for name, (*_, alike) in CASES.items() if alike])
def test_a_run_of_format_1_gets_its_old_batches(tmp_path, name):
    assert result(opened(name, tmp_path)) == json.loads(RECORDED.read_text())[name]


@pytest.mark.parametrize("name", [name for name, (*_, alike) in CASES.items() if not alike])
def test_what_it_misread_is_read_otherwise_or_refused(tmp_path, name):
    with contextlib.suppress(UserError):
        assert result(opened(name, tmp_path)) != json.loads(RECORDED.read_text())[name]
