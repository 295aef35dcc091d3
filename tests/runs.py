"""Whole runs of a tiny model, in this process or in a real one."""

import contextlib
import json
import random
import subprocess
import time

import numpy as np
import tokenizers

import gpt2_jax
from gpt2_jax import config as config_lib
from gpt2_jax import tokenizer as tokenizer_lib
from gpt2_jax.config.keys import KEYS
from gpt2_jax.model.config import ModelConfig, tensor_shapes
from gpt2_jax.training import trainer
from gpt2_jax.weights.export import export
from gpt2_jax.weights.resolve import resolve
from gpt2_jax.weights.source import Source
from tests import support, tiny

SHAPE = ModelConfig(n_layer=2, n_head=2, n_embd=32, n_ctx=64, n_vocab=257)


def byte_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: i for i, token in enumerate([*alphabet, "<|endoftext|>"])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return tokenizer_lib.load(folder)


def words(seed, count=4000):
    return " ".join(random.Random(seed).choices(["the", "cat", "sat", "on", "a", "mat."], k=count))


class Small:
    def __init__(self, folder):
        self.model, self.corpus = folder / "model", folder / "corpus.txt"
        self.tokenizer = byte_tokenizer(folder)
        self.export(self.model, tiny.tensors(SHAPE))
        self.corpus.write_text(words(0))

    def export(self, output, tensors):
        source = Source(
            "tiny", SHAPE, lambda: self.tokenizer, lambda: contextlib.nullcontext(tensors.get)
        )
        export(source, output, "huggingface", overwrite=True)

    def settings(self, changes):
        """In `changes`, a key may go without its group if it is the only one of its name."""
        keys = {key.split(".")[1]: key for key in KEYS}
        return {
            "model.source": str(self.model),
            "model.dropout": 0.1,
            "data.train": str(self.corpus),
            "data.seq_len": 16,
            "data.examples": False,
            "data.holdout": "end",
            "data.validation_fraction": 0.05,
            "train.epochs": 3.0,
            "train.keep_checkpoints": 2,
            "train.steps": 8,
            "train.batch_size": 4,
            "train.save_every": 2,
            "train.eval_every": 0,
            "train.eval_sequences": 4,
            "train.sample_every": 0,
            "train.sample_tokens": 10,
            "optimizer.name": "adafactor",
            "optimizer.learning_rate": 3e-3,
            "optimizer.schedule": "constant",
            "optimizer.warmup_steps": 2,
            "memory.step": "standard",
            "precision.weights": "float32",
            "precision.compute": "float32",
            "mesh.data": 1,
            "mesh.fsdp": -1,
            "mesh.tensor": 1,
        } | {
            "data.train" if key == "corpus" else keys.get(key, key): value
            for key, value in changes.items()
        }

    def config(self, **changes):
        return config_lib.load("124m").changed(self.settings(changes))

    def finetune(self, workdir, on_update=None, allow_changes=False, **changes):
        return gpt2_jax.finetune(self.config(**changes), workdir, on_update, allow_changes)

    def call(self, workdir, changes, **options):
        """The trainer with its own keywords. It loads no model afterwards."""
        trainer.train(self.config(**changes), workdir, **options)

    def flags(self, **changes):
        return ["--config=124m", *(f"--config.{k}={v}" for k, v in self.settings(changes).items())]

    def command(self, workdir, *args, code=0, **changes):
        return support.run(
            "train", f"--workdir={workdir}", *self.flags(**changes), *args, code=code
        )

    @contextlib.contextmanager
    def started(self, workdir, env=None, prefix=(), **changes):
        line = support.command_line("train", f"--workdir={workdir}", *self.flags(**changes))
        with subprocess.Popen(
            [*prefix, *line],
            env=support.environment(**env or {}),
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def rows(workdir):
    file = workdir / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line) for line in lines]


def record(workdir):
    return json.loads((workdir / "run.json").read_text())


def losses(workdir):
    found = rows(workdir)
    assert [row["step"] for row in found] == list(range(1, len(found) + 1))
    return [row["loss"] for row in found]


def saved(workdir):
    return sorted(int(p.name) for p in (workdir / "checkpoints").glob("*") if p.name.isdecimal())


def tensors(source):
    found = resolve(source)
    with found.open() as read:
        return {name: np.array(read(name)) for name in tensor_shapes(found.shape)}


def assert_same_run(one, other):
    assert losses(one) == losses(other)
    np.testing.assert_equal(tensors(one / "last"), tensors(other / "last"))


def wait_for(condition, *processes):
    deadline = time.monotonic() + 300
    while not condition():
        for process in processes:
            assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


def flip_byte(file, at=0.5):
    content = bytearray(file.read_bytes())
    content[int(at * len(content))] ^= 0x10
    file.write_bytes(content)
