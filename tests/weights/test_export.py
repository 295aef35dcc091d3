import dataclasses
import itertools
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from gpt2_jax.errors import UserError
from gpt2_jax.weights.export import FORMATS, export
from gpt2_jax.weights.resolve import resolve
from tests.weights.models import (
    SHAPE,
    assert_identical,
    random_tensors,
    small_tokenizer,
    source_of,
    tensors_of,
)


def test_every_format_converts_to_every_other(tmp_path):
    shape = dataclasses.replace(SHAPE, n_vocab=320)  # a padded embedding
    tensors, template = random_tensors(shape), {"user": "Question:\n", "assistant": "Réponse: "}
    for format in FORMATS:
        export(source_of(tensors, shape, template=template), tmp_path / format, format)
    for first, second in itertools.product(FORMATS, FORMATS):
        output = tmp_path / f"{first}-{second}"
        export(resolve(tmp_path / first), output, second)
        result = resolve(output)
        assert (result.shape, result.template) == (shape, template)
        assert result.tokenizer().fingerprint == small_tokenizer().fingerprint
        assert_identical(tensors_of(output), tensors)


@pytest.mark.parametrize("format", ["huggingface", "orbax"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_dtype_is_rounded_to(tmp_path, format, dtype):
    tensors = random_tensors()
    export(source_of(tensors), tmp_path, format, dtype)
    name = "h10/mlp/c_fc/w"
    assert_identical({name: tensors_of(tmp_path)[name]}, {name: tensors[name].astype(dtype)})


def test_openais_format_is_always_float32(tmp_path):
    tensors = random_tensors(dtype=ml_dtypes.bfloat16)
    export(source_of(tensors), tmp_path, "openai")
    assert_identical(tensors_of(tmp_path), {k: t.astype(np.float32) for k, t in tensors.items()})


@pytest.mark.parametrize("format", ["huggingface", "orbax"])
def test_a_weight_too_large_for_float16_is_refused(tmp_path, format):
    tensors = random_tensors()
    tensors["wpe"][0, 0] = 1e6
    with pytest.raises(UserError, match="wpe has values too large"):
        export(source_of(tensors), tmp_path / "out", format, "float16")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("format", "dtype", "words"),
    [("onnx", None, "no format"), ("orbax", "int8", "no dtype"), ("openai", "bfloat16", "float32")],
)
def test_a_bad_format_or_dtype_is_refused(tmp_path, format, dtype, words):
    with pytest.raises(UserError, match=words):
        export(source_of({}), tmp_path / "out", format, dtype)


def test_a_tokenizer_that_the_format_cannot_hold_is_refused_before_the_weights(tmp_path):
    source = source_of({}, tokenizer=small_tokenizer().with_added(["<user>"]))
    with pytest.raises(UserError, match="cannot hold added tokens"):
        export(source, tmp_path / "out", "openai")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("format", FORMATS)
def test_content_is_replaced_only_when_asked_and_only_by_a_whole_export(tmp_path, format):
    output, tensors = tmp_path / "out", random_tensors()
    output.mkdir()
    (output / "thesis.txt").write_text("my only copy")
    with pytest.raises(UserError, match="not empty"):
        export(source_of(tensors), output, format)
    unfinished = {name: tensor for name, tensor in tensors.items() if name != "ln_f/b"}
    with pytest.raises(KeyError):
        export(source_of(unfinished), output, format, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == [output, output / "thesis.txt"]
    export(source_of(tensors), output, format, overwrite=True)
    assert_identical(tensors_of(output), tensors)
    assert list(tmp_path.iterdir()) == [output] and not (output / "thesis.txt").exists()


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (".", "current folder"),
        ("..", "current folder"),
        ("models", "the model being read"),
        ("models/one", "the model being read"),
        ("models/one/checkpoint", "is a file"),
        ("models/one/checkpoint/out", "Cannot write"),
        ("gs://bucket/out", "local folder"),
    ],
)
def test_some_outputs_are_refused_even_with_overwrite(tmp_path, monkeypatch, output, words):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    export(source_of(random_tensors()), Path("models/one"), "openai")
    with pytest.raises(UserError, match=words):
        export(resolve("models/one"), Path(output), "huggingface", overwrite=True)
    assert_identical(tensors_of("models/one"), random_tensors())
