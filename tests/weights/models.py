"""Small models for the tests of the formats."""

import contextlib
import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from tokenizers import pre_tokenizers

from gpt2_jax import tokenizer as tokenizer_lib
from gpt2_jax.errors import UserError
from gpt2_jax.model.config import ModelConfig, tensor_shapes
from gpt2_jax.weights.resolve import resolve
from gpt2_jax.weights.source import Source

# Eleven layers, because h10 sorts before h2.
SHAPE = ModelConfig(n_layer=11, n_head=2, n_embd=8, n_ctx=16, n_vocab=259)
TEMPLATE = {"persona": "{text}\n", "user": "Q: {text}\n", "before_reply": "Ré:", "reply": " {text}"}
HTML = b"<!DOCTYPE html>\n<html><body>Quota exceeded</body></html>\n"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n"


def write_vocabulary(folder, names=("encoder.json", "vocab.bpe")):
    """The 256 bytes, two merges and the end of text."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the", "<|endoftext|>"]
    (folder / names[0]).write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / names[1]).write_text("#version: 0.2\nt h\nth e\n")


@functools.cache
def small_tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        write_vocabulary(Path(folder))
        return tokenizer_lib.load(Path(folder))


def random_tensors(shape=SHAPE, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    shapes = tensor_shapes(shape)
    return {name: random.normal(0, 0.3, dims).astype(dtype) for name, dims in shapes.items()}


def source_of(tensors, shape=SHAPE, tokenizer=None, template=None):
    return Source(
        "a model in memory",
        shape,
        lambda: tokenizer or small_tokenizer(),
        lambda: contextlib.nullcontext(tensors.__getitem__),
        template,
    )


def tensors_of(model):
    source = resolve(model)
    with source.open() as read:
        return {name: read(name) for name in tensor_shapes(source.shape)}


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert found[name].tobytes() == tensor.tobytes(), name


def assert_refused(model, *words):
    """Loading the model ends in one message that has all the words."""
    with pytest.raises(UserError) as error:
        resolve(model).tokenizer()
        tensors_of(model)
    for word in words:
        assert str(word) in str(error.value)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def flip_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)
