from pathlib import Path

import pytest

from gpt2_jax.errors import UserError
from gpt2_jax.model.config import weight_count
from gpt2_jax.weights.export import export
from gpt2_jax.weights.resolve import resolve, resolve_tokenizer
from tests.weights.models import (
    SHAPE,
    assert_refused,
    random_tensors,
    small_tokenizer,
    source_of,
    write_vocabulary,
)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("names", "weights"),
    [
        (["124M", "124m", "117M", "gpt2", "openai-community/gpt2"], 124_439_808),
        (["355M", "345m", "gpt2-medium"], 354_823_168),
        (["774M", "openai-community/gpt2-large"], 774_030_080),
        (["1558M", "GPT2-XL"], 1_557_611_200),
        (["neo-125m", "EleutherAI/gpt-neo-125M"], 125_198_592),
        (["neo-1.3b", "gpt-neo-1.3B"], 1_315_575_808),
        (["neo-2.7B", "EleutherAI/gpt-neo-2.7B"], 2_651_307_520),
    ],
)
def test_the_names_of_the_released_sizes(names, weights):
    assert {weight_count(resolve(name).shape) for name in names} == {weights}


def test_a_folder_wins_over_a_name():
    export(source_of(random_tensors()), Path("124M"), "huggingface")
    assert resolve("124M").shape == SHAPE


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    export(source_of(random_tensors()), Path("~/model"), "huggingface")
    assert resolve("~/model").shape == resolve(tmp_path / "model").shape == SHAPE


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("", "No model is named"),
        ("744M", "no GPT-2 of size 744M"),
        ("1.5B", "1558M"),
        ("./poems", "no folder"),
        ("~no-such-user/x", "home folder"),
        ("a/b/c", "no folder"),
        (Path("poems"), "no folder"),
        ("x" * 300, "x" * 50),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_name_that_is_no_model(name, words):
    assert_refused(name, words)


def test_the_folder_above_a_model_gets_a_hint():
    export(source_of(random_tensors()), Path("checkpoint/run1"), "openai")
    assert_refused("checkpoint", "holds no model", Path("checkpoint/run1"))


@pytest.mark.parametrize(
    ("file", "words"), [("run.tar.gz", "Unpack"), ("model.safetensors", "Name the model's folder")]
)
def test_a_file_that_is_no_model(file, words):
    Path(file).write_text("anything")
    assert_refused(file, file, words)


def test_weights_without_their_config():
    Path("model.safetensors").write_text("anything")
    assert_refused(".", "has no config.json")


def test_a_config_without_weights_hides_no_other_format():
    export(source_of(random_tensors()), Path("model"), "openai")
    Path("model/config.json").write_text("{}")
    assert resolve("model").shape == SHAPE
    Path("config.json").write_text("{}")
    assert_refused(".", "has no weights", "pytorch_model.bin")


@pytest.mark.parametrize("format", ["huggingface", "openai"])
def test_a_tokenizer_is_given_to_a_model_that_lacks_one(format):
    export(source_of(random_tensors()), Path("model"), format)
    for pattern in ("*token*", "vocab.*", "merges.txt", "encoder.json"):
        for file in Path("model").glob(pattern):
            file.unlink()
    assert_refused("model", "no vocabulary", "--tokenizer")
    Path("words").mkdir()
    write_vocabulary(Path("words"))
    assert resolve("model", "words").tokenizer().fingerprint == small_tokenizer().fingerprint


def test_a_given_tokenizer_never_replaces_the_models_own():
    export(source_of(random_tensors()), Path("model"), "huggingface")
    Path("words").mkdir()
    write_vocabulary(Path("words"))
    assert resolve("model", "words").tokenizer().encode("the") == [257]
    Path("words/vocab.bpe").write_text("#version: 0.2\nt h\n")
    with pytest.raises(UserError, match="other ids"):
        resolve("model", "words").tokenizer()


@pytest.mark.parametrize("name", ["words", "words/merges.txt"])
def test_a_tokenizer_may_come_from_a_model_of_another_architecture(name):
    Path("words").mkdir()
    write_vocabulary(Path("words"), ("vocab.json", "merges.txt"))
    Path("words/config.json").write_text('{"model_type": "roberta"}')
    assert resolve_tokenizer(name).encode("the") == [257]
