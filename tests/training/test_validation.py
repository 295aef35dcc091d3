"""The best checkpoint, patience and callbacks."""

import numpy as np
import pytest

import gpt2_jax
from gpt2_jax import UserError
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.training.loop import Loop, Requests
from gpt2_jax.weights.resolve import resolve
from tests import runs
from tests.support import oracle

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_device")]


@pytest.fixture
def harmful(tmp_path):
    """Settings under which the held-out loss is worse at each validation than at the start."""
    (held_out := tmp_path / "held_out.txt").write_text("QXZ#" * 50 + "WV%!" * 50)
    return {"validation": held_out, "eval_every": 2, "keep_checkpoints": 1, "learning_rate": 0.1}


def test_the_best_may_be_the_start_and_is_scored_again(small, tmp_path, harmful, capsys):
    run = tmp_path / "run"
    model = small.finetune(run, steps=6, **harmful)
    printed = capsys.readouterr().err
    assert "validation loss is rising" in printed and "training only harmed" in printed
    assert runs.saved(run) == [0, 6]
    assert "is step 0, the model before this run's training" in printed
    for name in (run / "best", f"{run}/"):
        assert resolve(name).training().step == 0
    np.testing.assert_array_equal(model.logits([1, 2]), gpt2_jax.load(small.model).logits([1, 2]))
    assert resolve(run / "last").training().step == 6

    small.finetune(run, eval_sequences=1, **harmful)
    small.finetune(tmp_path / "fresh", steps=1, eval_sequences=1, **harmful)
    scores = RunFolder(run).val_losses(runs.record(run)["validation"])
    assert runs.saved(run) == [0, 8] and RunFolder(run).best() == 0
    assert scores[0] == runs.rows(tmp_path / "fresh")[0]["start_val_loss"]
    assert scores[0] != runs.rows(run)[0]["start_val_loss"]


def test_patience_survives_a_stop_that_cuts_off_a_validation(small, tmp_path, harmful, capsys):
    run, changes = tmp_path / "run", harmful | {"steps": 50, "patience": 3, "save_every": 0}
    changes |= {"eval_every": 1, "learning_rate": 0.0}  # so no update beats the start
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "_requests", lambda *_, **__: Requests(stop=True))  # as a signal does
        small.finetune(run, **changes)
    assert "val_loss" not in runs.rows(run)[0]
    small.call(run, changes, callbacks=[lambda event: event.step == 2 and event.stop()])
    assert runs.saved(run) == [0, 2]
    for _ in range(2):  # the second finds it finished
        capsys.readouterr()
        small.finetune(run, **changes)
        assert ["val_loss" in row for row in runs.rows(run)] == [True] * 3
        assert "raise train.patience" in capsys.readouterr().err


def test_a_run_that_ends_by_the_clock_scores_its_last_step(small, tmp_path):
    small.call(tmp_path, {"eval_every": 5, "max_hours": 1e-9})
    (row,) = runs.rows(tmp_path)
    assert row["val_loss"] < row["start_val_loss"] and RunFolder(tmp_path).best() == 1


def test_a_callback_logs_uses_the_model_and_stops(small, tmp_path):
    events, logits = [], []

    def callback(event):
        events.append(event)
        logits.append(event.model.logits([1, 2]))
        event.log(double=np.float32(2 * event.step), undefined=float("nan"))
        for wrong in ({"loss": 1}, {"words": "many"}):
            with pytest.raises(UserError, match=next(iter(wrong))):
                event.log(**wrong)
        if event.step == 6:
            event.stop()

    model = gpt2_jax.finetune(
        small.config(eval_every=3, save_every=0), tmp_path, callbacks=[callback]
    )
    rows = [row for row in runs.rows(tmp_path) if "double" in row]
    assert rows == [event.metrics for event in events] and rows[0]["undefined"] is None
    assert [(row["step"], row["double"]) for row in rows] == [(3, 6), (6, 12)]
    assert len(runs.losses(tmp_path)) == runs.saved(tmp_path)[-1] == 6
    np.testing.assert_array_equal(logits[1], model.logits([1, 2]))
    with pytest.raises(UserError, match="only while the callback runs"):
        events[0].model  # noqa: B018

    (file,) = tmp_path.glob("tensorboard/*")
    read = oracle("tensorflow").compat.v1.train.summary_iterator
    found = [(v.tag, e.step, v.simple_value) for e in read(str(file)) for v in e.summary.value]
    assert [entry[1:] for entry in found if entry[0] == "double"] == [(3, 6), (6, 12)]
    assert [step for tag, step, _ in found if tag == "val_loss"] == [0, 3, 6]


def test_patience_and_callbacks_need_validation(small, tmp_path):
    with pytest.raises(UserError, match="no validation, but train.patience"):
        small.finetune(tmp_path / "run", patience=1)
    with pytest.raises(UserError, match="no validation, but callbacks"):
        small.call(tmp_path / "run", {}, callbacks=[print])
