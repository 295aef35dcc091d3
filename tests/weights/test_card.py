import dataclasses
import json
import re
import shutil

import pytest

from gpt2_jax.weights import card
from gpt2_jax.weights.export import export
from gpt2_jax.weights.resolve import resolve
from gpt2_jax.weights.source import Training
from tests.support import ROOT, oracle
from tests.weights.models import SHAPE, TEMPLATE, random_tensors, source_of


def block(text, language):
    return re.search(f"```{language}\n(.*?)\n```", text, re.DOTALL)[1]


@pytest.mark.parametrize("route", [["huggingface"], ["orbax", "huggingface"]])
@pytest.mark.slow
def test_the_card_tells_how_a_run_was_trained(tmp_path, route):
    model = shutil.copytree(ROOT / "tests/fixtures/format1/run", tmp_path / "run")
    with open(model / "metrics.jsonl", "a") as metrics:  # after the checkpoint, and cut short
        metrics.write('{"step": 4, "loss": 1.0}\n{"step": 5, "lo')
    for format in route:
        export(resolve(model), model := tmp_path / format, format)
    text = (model / "README.md").read_text()
    assert 'Trained from scratch on `"corpus.txt"`, for 3 updates' in text
    assert "| training, at update 3 | 5.3051 |\n| validation, at update 3 | 5.2018 |" in text
    settings = json.loads(block(text, "json"))
    assert (settings["optimizer.learning_rate"], settings["train.batch_size"]) == (0.01, 2)
    assert "base_model" not in text and str(tmp_path) not in text


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("124M", "openai-community/gpt2"),
        ("", ""),
        ("/home/me/old/", "old"),
        ("/home/me/best", "best"),  # of no run
        ("gpt2", "gpt2"),  # the folder
        *((f"runs/poems{end}", "poems") for end in ("", "/", "/best", "/last/", "/earlier/1/best")),
        ("runs/poems/checkpoints/200 (1)", "poems"),
        ("runs/poems/tokenizer/..", "poems"),
        *((f"gs://mine/runs/poems{end}", "poems") for end in ("/", "/last", "/checkpoints/7")),
        *((f"gs://mine{end}", "model") for end in ("", "/best")),
    ],
)
def test_a_model_is_named_without_its_path(tmp_path, monkeypatch, model, name):
    monkeypatch.chdir(tmp_path)
    for folder in ("gpt2", "runs/poems/tokenizer"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "runs/poems/run.json").touch()
    assert card.public_name(model) == name


def test_names_stay_text():
    training = Training("openai-community/gpt2", "a`<b>\n# c\udcff.txt", 1, {}, {})
    text = card.text(dataclasses.replace(source_of({}), training=lambda: training), "gpt2")
    assert 'base_model: "openai-community/gpt2"' in text.split("---")[1]
    assert json.loads(re.search(" on `(.*?)`,", text.encode().decode())[1]) == training.data


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "start"),
    [(None, "Once upon"), (TEMPLATE, ""), ({"row": '[["{a}":]] {b}'}, '"{a}":')],
)
def test_the_example_works(tmp_path, monkeypatch, capsys, template, start):
    oracle("transformers")
    shape = dataclasses.replace(SHAPE, n_layer=1, n_ctx=32)
    export(source_of(random_tensors(shape), shape, template=template), tmp_path, "huggingface")
    monkeypatch.chdir(tmp_path)
    code = block((tmp_path / "README.md").read_text(), "python")
    chats = oracle("transformers").AutoTokenizer.from_pretrained(".").chat_template
    assert ("messages" in code) == bool(chats) and (chats or template is not TEMPLATE)
    start = "" if chats else start
    exec(code, {})
    printed = capsys.readouterr().out
    assert printed.startswith(start) and len(printed) > len(start) + 1
