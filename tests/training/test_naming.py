"""Which checkpoint RUN, RUN/best and RUN/last mean."""

# ruff: noqa: F811

import pytest

from gpt2_jax import UserError
from gpt2_jax.checkpoint import records
from gpt2_jax.training import saving
from gpt2_jax.training.folders import RunFolders
from gpt2_jax.weights.export import export
from gpt2_jax.weights.resolve import resolve
from tests import runs
from tests.training.saved_runs import finished, saver_parts  # noqa: F401

pytestmark = [pytest.mark.usefixtures("one_device"), pytest.mark.slow]


@pytest.fixture
def run_with(saver_parts, tmp_path):
    """Makes a run from held-out losses by step. Each weight of a checkpoint equals its step."""

    def make(losses, eval_every=1):
        run, save = saver_parts(tmp_path)
        record = run.record()
        record["resolved"]["train.eval_every"] = eval_every
        records.write(run.path / "run.json", record)
        saver = saving.Saver(RunFolders(run), len(losses))
        for step, loss in losses.items():
            save(saver, step, loss)
        saver.close()
        return tmp_path / "run"

    return make


def step_of(name):
    source = resolve(name)
    with source.open() as read:
        assert read("ln_f/g")[0] == source.training().step
    return source.training().step


def test_a_bare_run_is_its_best_and_falls_back_on_the_next_best(run_with, capsys):
    run = run_with({1: 3.0, 2: 2.9, 3: 4.0, 4: 8.4})
    assert [step_of(run / name) for name in ("", "best", "last", "checkpoints/3")] == [2, 2, 4, 3]
    assert not capsys.readouterr().err
    runs.flip_byte(runs.largest_file(run / "checkpoints/2/weights"))
    assert step_of(run) == 1 and "checkpoint 2 is damaged" in capsys.readouterr().err
    with pytest.raises(UserError, match="Cannot load the model"):
        runs.tensors(run / "best")
    runs.flip_byte(run / "checkpoints/1/manifest/manifest.json")
    assert step_of(run) == 3 and "checkpoint 1 is damaged" in capsys.readouterr().err


def test_a_last_checkpoint_without_a_score_is_pointed_out(run_with, capsys):
    run = run_with({1: 2.0, 2: None})
    assert step_of(run) == 1 and f"{run / 'last'} names it" in capsys.readouterr().err


def test_the_start_is_the_best_only_if_it_has_beaten_a_later_step(run_with, capsys):
    run = run_with({0: 2.0, 3: None})
    assert step_of(run) == 3 and not capsys.readouterr().err
    (run / "metrics.jsonl").write_text('{"step": 2, "val_loss": 5.0}\n')  # which has been pruned
    assert step_of(run) == 0 and "before this run's training" in capsys.readouterr().err


def test_a_run_that_went_on_without_validation_is_its_last(run_with):
    run = run_with({1: 2.0, 2: None}, eval_every=0)
    assert (step_of(run), step_of(run / "best")) == (2, 1)
    with pytest.raises(UserError, match="lies in the run"):
        export(resolve(run), run / "last", "huggingface")
