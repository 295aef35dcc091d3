"""No output replaces an input, a run or a backup."""

import shutil

import pytest

from gpt2_jax import UserError
from gpt2_jax.checkpoint import ownership
from gpt2_jax.checkpoint.outputs import check_output
from gpt2_jax.checkpoint.run_folder import RunFolder
from tests.support import ROOT


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(ROOT / "tests/fixtures/format1/run", home / "runs/run")
    mine = ["model/config.json", "old/a", "blobs/b", "in.txt"]
    for name in (*mine, "runs/run/export/a", "runs/run/mine.txt"):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text("mine")
    (home / "model/weights").symlink_to(home / "blobs/b")
    (home / "link").symlink_to(home / "runs/run/checkpoints")
    (home / "link.txt").symlink_to(home / "in.txt")
    return home


@pytest.mark.parametrize(
    "output, cause",
    [
        ("runs", "holds .*run, which is a run"),
        ("runs/run", "is a run"),
        ("runs/run/checkpoints", "lies in the run"),
        ("runs/run/checkpoints/3", "lies in the run"),
        ("runs/run/checkpoints/4", "lies in the run"),
        ("runs/run/metrics.jsonl", "lies in the run"),
        ("runs/run/export", "lies in the run"),
        ("link", "lies in the run"),
        ("link/../samples", "lies in the run"),
        ("in.txt", "the input"),
        ("link.txt", "the input"),
        ("model", "the input"),
        ("model/config.json", "lies in the input"),
        ("blobs", "holds, the input"),
        ("drive/MyDrive/export", "not mounted"),
    ],
)
def test_refused(home, output, cause):
    with pytest.raises(UserError, match=cause):
        check_output(home / output, [home / "model", home / "in.txt"])


@pytest.mark.parametrize("output", ["new", "old", "model/new", "runs/run/new", "runs/run/mine.txt"])
def test_allowed(home, output):
    inputs = [home / "model", home / "runs/run", "", "openai-community/gpt2"]
    assert check_output(home / output, inputs) is None


def test_a_run_that_is_only_starting_is_refused(tmp_path):
    with ownership.locked(RunFolder(tmp_path / "run")), pytest.raises(UserError, match="is a run"):
        check_output(tmp_path / "run")
