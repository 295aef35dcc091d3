import json

import numpy as np
import pytest

import gpt2_jax
from gpt2_jax import reading
from gpt2_jax.evaluation import hellaswag
from tests import runs

LINES = reading.data_config({"documents": "lines"})


def test_both_layouts_give_the_harness_s_texts(tmp_path):
    rows = [
        {"activity_label": "Tea", "ctx_a": "It boils.", "ctx_b": "then, a man", "label": 2.0},
        {"activity_label": "Home", "ctx_a": "[header] How to sit [title] Bend.", "ctx_b": ""},
    ]
    endings = {"endings": ["a.", "b [step] c.", "d.", "e."], "label": "1"}
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(endings | row) for row in rows))
    shown = "a.\nb c.\nd.\ne.\n"
    lines = f"Tea: It boils. then, a man\n2\n{shown}Home: How to sit. Bend.\n1\n{shown}"
    (tmp_path / "a.txt").write_text(lines)
    for name in ("a.jsonl", "a.txt"):
        assert [item[1:] for item in hellaswag.read(tmp_path / name, LINES)] == [
            ("Tea: It boils. Then, a man", shown.splitlines(), 2),
            ("Home: How to sit. Bend.", shown.splitlines(), 1),
        ]
    for wrong, words in [(lines[:-3], "7 is no item"), (lines.replace("2", "4"), "right ending")]:
        (tmp_path / "a.txt").write_text(wrong)
        with pytest.raises(gpt2_jax.UserError, match=words):
            list(hellaswag.read(tmp_path / "a.txt", LINES))


@pytest.mark.slow
def test_the_public_file_is_read_whole(shared):
    items = list(hellaswag.read(shared / "data/hellaswag/hellaswag_val_full.txt.bz2", LINES))
    assert len(items) == 10042 and items[0].context.endswith("on a roof. He")


@pytest.mark.slow
def test_a_shared_context_gives_the_scores_of_whole_sequences(small, tmp_path):
    contexts = ["a", "the cat", "on a mat", runs.words(0, 40) + "."]  # the last is too long
    endings = ["sat", "a", "the cat", "on on"]
    (file := tmp_path / "a.txt").write_text(
        "".join("\n".join([text, str(i), *endings, ""]) for i, text in enumerate(contexts))
    )
    model = gpt2_jax.load(small.model)
    result = model.evaluate(file, task="hellaswag", output=tmp_path / "rows.jsonl")
    rows = list(map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines()))

    def plainly(context, ending):
        ids = model.encode(f"{context[-57:]} {ending}")
        logits = model.logits((ids[:-1] + [0] * 64)[:64])
        logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        return logprobs[np.arange(len(ids) - 1), ids[1:]][-len(ending) - 1 :].sum()

    expected = np.array([[plainly(text, ending) for ending in endings] for text in contexts])
    np.testing.assert_allclose([row["log_probabilities"] for row in rows], expected, atol=1e-3)
    normalized = (expected / list(map(len, endings))).argmax(1)
    assert [row["prediction_normalized"] for row in rows] == normalized.tolist()
    assert result["accuracy"] == np.mean(expected.argmax(1) == range(4))
    assert result["accuracy_normalized"] == np.mean(normalized == range(4))
