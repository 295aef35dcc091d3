import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpt2_jax
from gpt2_jax.evaluation import protocols
from gpt2_jax.weights.source import Source
from tests import runs, support


@pytest.mark.slow
@given(st.integers(1, 200), st.integers(2, 20), st.integers(1, 20))
def test_each_token_is_scored_once(small, tmp_path_factory, size, context, stride):
    (file := tmp_path_factory.mktemp("text") / "a.txt").write_text(text := runs.words(size)[:size])
    source = Source(
        "tiny", dataclasses.replace(runs.SHAPE, n_ctx=context), lambda: small.tokenizer, None
    )
    task = protocols.prepare(file, source, stride=min(stride, context))
    examples = list(task.examples)
    assert [i for e in examples for i in e.ids[1:][e.counts]] == small.tokenizer.encode(text)[1:]
    assert all(len(e.counts) <= context for e in examples)


@pytest.mark.slow
def test_sharded_perplexity_equals_that_of_the_logits(small, tmp_path):
    model, file = gpt2_jax.load(small.model), tmp_path / "a.txt"
    file.write_text("the cat sat on a mat.")
    ids = model.encode(file.read_text())
    expected = -jax.nn.log_softmax(model.logits(ids))[
        np.arange(len(ids) - 1), np.array(ids[1:])
    ].mean()
    assert model.evaluate(file)["perplexity"] == pytest.approx(np.exp(expected), rel=1e-5)
    for options in (
        {"stride": 65},
        {"limit": 0},
        {"task": "dialogue"},
        {"task": "x"},
        {"strid": 1},
    ):
        with pytest.raises(gpt2_jax.UserError, match=next(iter(options))):
            model.evaluate(file, **options)


@pytest.mark.slow
def test_a_slice_of_each_benchmark_agrees_with_transformers(shared, optimized):
    support.oracle("transformers")
    tool = [sys.executable, "-m", "tools.checks.evaluation", shared, "--slice"]
    result = subprocess.run(tool, env=support.environment(), capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("agrees") == 3, result
