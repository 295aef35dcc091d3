import jax
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax.errors import UserError
from gpt2_jax.tasks.head import Head
from gpt2_jax.weights.task import TaskRecord
from tests import runs
from tests.data.helpers import json_lines, write
from tests.support import oracle
from tests.tasks.test_prefer import PAIRS

REWARD = {"task.kind": "reward", "seq_len": 32, "batch_size": 6, "dropout": 0.0, "save_every": 0}
REWARD |= {"optimizer.name": "adamw", "learning_rate": 1e-3, "warmup_steps": 0}
ASKED, YES = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}
NO = YES | {"content": "No"}
CHAT = ["User: Hi\nBot: Yes", "User: Hi\nBot: No"]


@pytest.mark.parametrize(
    ("row", "template", "texts"),
    [
        ({"prompt": "a:", "chosen": " b", "rejected": " c"}, "", ["a: b", "a: c"]),
        ({"Chosen": "a b", "Rejected": "a c"}, "", ["a b", "a c"]),
        ({"question": "a", "chosen": "b", "rejected": "c"}, "", ["a\nb", "a\nc"]),
        ({"instruction": "a", "input": "i", "output": "b"}, "", ["a\ni\nb"]),
        ({"prompt": [ASKED], "chosen": [YES], "rejected": [NO]}, "", CHAT),
        ({"prompt": "Hi", "chosen": [ASKED, YES], "rejected": [ASKED, NO]}, "", CHAT),
        ({"q": "a", "chosen": "b", "rejected": "c"}, "{q}? {response}.", ["a? b.", "a? c."]),
        ({"q": "a", "response": "b"}, "{q}? {response}.", ["a? b."]),
        ({"system": "S", "prompt": "Hi", "response": [ASKED, YES]}, "", [f"Persona: S\n{CHAT[0]}"]),
        ({"text": "a b"}, "", ["a b"]),
    ],
)
def test_a_row_gives_these_texts(row, template, texts):
    (item,) = Head(TaskRecord("reward", template=template)).read([row], {}, labelled=False)
    assert [item.text + answer for answer in item.candidates] == texts


def test_pairs_with_nothing_to_compare_are_left_out_and_counted(capsys):
    rows = [PAIRS[0] | {"chosen": ""}, PAIRS[1], PAIRS[2] | {"chosen": PAIRS[2]["rejected"]}]
    (item,) = Head(TaskRecord("reward")).read(rows, {}, labelled=True)
    assert item.text == PAIRS[1]["prompt"] and "Left out 2 row(s)" in capsys.readouterr().err


def test_a_row_without_a_pair_and_a_template_without_the_answer_are_refused():
    with pytest.raises(UserError, match="needs the columns 'chosen' and 'rejected'"):
        list(Head(TaskRecord("reward")).read([{"text": "a", "label": 1}], {}, labelled=True))
    with pytest.raises(UserError, match="each answer fills {response}"):
        list(Head(TaskRecord("reward")).read(PAIRS, {"template": "{prompt}"}, labelled=True))


@pytest.mark.slow
def test_ten_updates_give_trls_losses_and_the_export_gives_our_scores(small, tmp_path, monkeypatch):
    trl, transformers, datasets = map(oracle, ("trl", "transformers", "datasets"))
    one = jax.devices()[:1]
    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, lambda *args, **options: one)
    rows, start, end = PAIRS[:6], tmp_path / "start", tmp_path / "end"
    settings = REWARD | {
        "corpus": str(write(tmp_path / "pairs.jsonl", json_lines(rows))),
        "eval_sequences": 6,
        "data.validation": str(write(tmp_path / "again.jsonl", json_lines(rows[::-1]))),
    }
    small.call(tmp_path / "first", settings | {"steps": 1})  # so that both begin with one head
    gpt2_jax.load(f"{tmp_path}/first/last").save(start)
    small.call(tmp_path / "run", settings | {"steps": 10, "source": str(start), "eval_every": 10})

    options = trl.RewardConfig(
        output_dir=str(tmp_path / "trl"),
        max_steps=10,
        per_device_train_batch_size=len(rows),
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )
    trainer = trl.RewardTrainer(str(start), options, train_dataset=datasets.Dataset.from_list(rows))
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history[:10]]
    np.testing.assert_allclose(runs.losses(tmp_path / "run"), losses, atol=1e-3, rtol=0)
    assert losses[-1] < losses[0] - 0.3

    model = gpt2_jax.load(f"{tmp_path}/run/last")
    model.save(end)
    texts = [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")]
    scorer = transformers.pipeline("text-classification", str(end), function_to_apply="none")
    scores = [found["score"] for found in scorer(texts)]
    np.testing.assert_allclose(np.ravel(model.predict(rows)), scores, atol=1e-4)
    np.testing.assert_allclose(gpt2_jax.load(end).predict(texts), scores, atol=1e-4)
    figures, last = model.evaluate(rows), runs.rows(tmp_path / "run")[-1]
    assert figures["margin"] == pytest.approx(last["val_margin"], abs=1e-4)
    assert figures["margin"] == pytest.approx(
        np.mean(scores[::2]) - np.mean(scores[1::2]), abs=1e-4
    )
