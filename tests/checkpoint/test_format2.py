"""What format 2 stored opens in every version. Never write these fixtures again.

Commit 6d3cc1b made them from tiny models. It stopped each run at `step`, and also trained a copy to
its end with the same `flags`, which gave the `losses`.
"""

import json
import tarfile

import numpy as np
import pytest

import gpt2_jax
from gpt2_jax import cli, train
from gpt2_jax.weights.resolve import resolve
from tests import runs
from tests.support import ROOT

pytestmark = [pytest.mark.usefixtures("one_device"), pytest.mark.slow]
FIXTURES = ROOT / "tests/fixtures/format2"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The current folder, as that of the commands which began the runs."""
    with tarfile.open(FIXTURES / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", EXPECTED)
def test_runs_and_exports_predict_the_same(stored, name):
    expected, row = EXPECTED[name], {"text": "we up x", "candidates": ["no", "yes"]}
    last = f"runs/{name}/checkpoints/{expected['step']}"
    for source in [last, *(f"exports/{name}-{format}" for format in expected["exports"])]:
        has_base = name == "lora" and not source.endswith("huggingface")
        model = gpt2_jax.load(source, base="models/gpt2" if has_base else None)
        logits = model.logits(model.encode("the cat"))[-1, :8]
        np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
        if name == "regress":
            assert model.predict([row]) == pytest.approx(expected["predict"], abs=1e-3)
        elif "predict" in expected:
            assert model.predict([row]) == expected["predict"]
            shares = model.predict_proba([row])[0]
            np.testing.assert_allclose(shares, expected["probabilities"], atol=1e-5)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_command_that_began_a_run_resumes_it_as_if_never_stopped(stored, name, capsys):
    expected, values = EXPECTED[name], train.define_flags()
    cli.parse(values, ["train", *expected["flags"], f"--workdir=runs/{name}"])
    train.main(values)
    assert f"Resuming from step {expected['step']}" in capsys.readouterr().err
    np.testing.assert_allclose(runs.losses(stored / "runs" / name), expected["losses"], atol=1e-4)


def test_prompts_get_a_start_token_where_the_record_shows_that_examples_had_one(stored):
    started = [name for name in EXPECTED if resolve(f"runs/{name}").prompt_tokenizer().prefix]
    assert started == ["rows", "lora"]
