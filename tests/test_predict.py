"""`predict` and `evaluate`, as commands and as methods."""

import csv
import itertools
import json

import numpy as np
import pytest
from sklearn import metrics

import gpt2_jax
from gpt2_jax.evaluation import results
from gpt2_jax.tasks.head import Head
from gpt2_jax.tasks.head_kind import Prediction
from gpt2_jax.weights.resolve import resolve
from gpt2_jax.weights.task import TaskRecord
from tests import heads, runs
from tests.test_commands import call  # noqa: F401

pytestmark = pytest.mark.slow
TEXTS = ["=1+1", "the cat", "+", 'a "b",\nc', "data.csv", "🌍 é", runs.words(0, 60), "z", "0"]
LABELS = ("good", "@bad", 3)


def lines(file):
    return list(map(json.loads, file.read_bytes().splitlines()))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return heads.saved(tmp_path_factory.mktemp("classifier"), TaskRecord("classify", LABELS))


@pytest.fixture
def table(tmp_path):
    rows = [(i, text, LABELS[i % 3]) for i, text in enumerate(TEXTS)]
    with open(tmp_path / "data.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("id", "text", "label"), *rows])
    return tmp_path / "data.csv"


def test_each_row_is_written_with_its_result(call, classifier, table, tmp_path):  # noqa: F811
    model, flags = gpt2_jax.load(classifier), ("predict", "--model", classifier, "--data", table)
    printed = call(*flags)
    rows = list(map(json.loads, printed.out.splitlines()))
    assert [row["text"] for row in rows] == TEXTS and "windows" in printed.err
    assert [row["prediction"] for row in rows] == model.predict(TEXTS) == model.predict(table)
    shares = [[row["probabilities"][str(label)] for label in model.labels] for row in rows]
    np.testing.assert_allclose(shares, model.predict_proba(TEXTS), atol=1e-5)
    np.testing.assert_allclose(model.predict_proba("data.csv"), shares[4:5], atol=1e-5)
    assert model.predict([]) == [] and model.predict_proba([]).shape == (0, 3)

    call(*flags, "--output=out.csv")
    with open(tmp_path / "out.csv", encoding="utf-8", newline="") as file:
        header, *cells = csv.reader(file)
    assert header == ["id", "text", "label", "prediction", "probabilities"]
    assert [row[1] for row in cells] == ["'=1+1", *TEXTS[1:]] and cells[1][2] == "'@bad"
    assert [json.loads(row[4]) for row in cells] == [row["probabilities"] for row in rows]


def test_mistakes_leave_nothing_behind(call, small, classifier, table, tmp_path):  # noqa: F811
    before = table.read_bytes()
    (tmp_path / "link.csv").symlink_to(table)
    for command, model, flag, words in [
        ("predict", classifier, "--output=link.csv", "input"),
        ("evaluate", classifier, "--output=data.csv", "input"),
        ("predict", classifier, "--output=out.xlsx", ".jsonl or .json"),
        ("predict", classifier, "--column=body", "body"),
        ("predict", small.model, "--output=out.csv", "no head"),
        ("evaluate", classifier, "--label_column=id", "which the model lacks"),
        ("evaluate", classifier, "--task=regress", "classify"),
        ("evaluate", classifier, "--stride=3", "stride"),
    ]:
        assert words in call(command, "--model", model, "--data", table, flag, code=2).err
    assert table.read_bytes() == before and len(list(tmp_path.iterdir())) == 2


def test_a_classifier_is_evaluated_by_its_task(call, classifier, table, tmp_path):  # noqa: F811
    flags = "--model", classifier, "--data", table, "--output=rows.jsonl"
    printed = call("evaluate", *flags)
    result, rows = json.loads(printed.out), lines(tmp_path / "rows.jsonl")
    truth, found = ([str(row[name]) for row in rows] for name in ("label", "prediction"))
    assert (result["task"], result["examples"], len(rows)) == ("classify", 9, 9)
    assert result["accuracy"] == metrics.accuracy_score(truth, found)
    assert result["macro_f1"] == pytest.approx(metrics.f1_score(truth, found, average="macro"))
    assert {row["label"]: row["support"] for row in result["classes"]} == {
        "good": 3,
        "@bad": 3,
        3: 3,
    }
    assert "precision  recall" in printed.err
    again = "--model", classifier, "--data=rows.jsonl", "--label_column=prediction"
    assert json.loads(call("evaluate", *again).out)["accuracy"] == 1


@pytest.mark.parametrize(
    ("task", "rows", "metric"),
    [
        (TaskRecord("multilabel", tuple("abcdefgh")), TEXTS[:2], "macro_f1"),
        (
            TaskRecord("regress", template="{a}\\n{b}"),
            [("x", "y"), ("the", "cat"), ("a", "a")],
            "pearson",
        ),
        (
            TaskRecord("tag", ("O", "B-x", "I-x", "B-y", "I-y")),
            ["🌍 the\r\ncat  sat, é"],
            "span_f1",
        ),
        (
            TaskRecord("choose"),
            [{"text": "the", "candidates": ["cat", "mat", "on a"]}],
            "hits_at_1",
        ),
    ],
)
def test_a_model_s_own_predictions_score_perfectly(tmp_path, one_device, task, rows, metric):
    model = gpt2_jax.load(heads.saved(tmp_path / "model", task))
    found = list(model._predicted(rows))
    assert [row["prediction"] for row in found] == model.predict(rows)
    labelled = [row | {"label": row["prediction"]} for row in found]
    result = model.evaluate(labelled, output=tmp_path / "rows.jsonl")
    assert result[metric] == pytest.approx(1) and len(lines(tmp_path / "rows.jsonl")) == len(rows)
    if task.kind == "tag":
        (spans,), (shares,) = model.predict(rows), model.predict_proba(rows)
        assert model.labels == ["x", "y"] and 0 < len(spans) == len(shares)
        assert all(rows[0][x["start"] : x["end"]] == x["text"] == x["text"].strip() for x in spans)


def test_rows_are_read_as_they_are_needed(classifier):
    numbers = itertools.count()
    items = Head.of(resolve(classifier)).read((f"a {i}" for i in numbers), {}, labelled=False)
    found = results.in_order(lambda some: [Prediction(0)] * len(some), items)
    assert next(found)[0].text == "a 0" and next(numbers) < 2000


def test_a_chooser_on_plain_text_is_a_language_model(small, one_device, tmp_path):
    model = gpt2_jax.load(heads.saved(tmp_path, TaskRecord("choose")))
    assert model.evaluate(small.corpus, limit=1)["task"] == "perplexity"


def test_exact_match_counts_the_answers_that_were_learned(small, one_device, tmp_path):
    rows = [{"prompt": p, "completion": c} for p, c in [("a:", "cat"), ("b:", "mat")]]
    config = small.config(corpus="", steps=60, save_every=0, dropout=0, learning_rate=1e-2)
    model = gpt2_jax.finetune(config, tmp_path / "run", data=rows * 20)
    rows += [{"prompt": "a:", "completion": "ca"}, {"prompt": "b:", "completion": "cat"}]
    result = model.evaluate(rows, task="exact_match", output=tmp_path / "a.jsonl")
    assert [row["prediction"] for row in lines(tmp_path / "a.jsonl")] == ["cat", "mat"] * 2
    scored = model.evaluate(rows, output=tmp_path / "b.jsonl")
    assert result["exact_match"] == scored["exact_match"] == 0.5
    each = lines(tmp_path / "b.jsonl")
    assert [row["exact_match"] for row in each] == [True, True, False, False]
    total = sum(row["log_probability"] for row in each)
    assert -total / scored["tokens"] == pytest.approx(scored["loss"])
    with pytest.raises(gpt2_jax.UserError, match="no answer"):
        model.evaluate([{"prompt": "a:"}], task="exact_match")
