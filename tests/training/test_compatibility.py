"""Runs of the first released version, whose code comes from git, go on in this one."""

import io
import json
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest

from tests import runs, support

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_device")]

RELEASED = "6458e31"
# Does each [settings, workdir] on its standard input.
PROGRAM = """
import json, sys
import gpt2_jax
from gpt2_jax import config
for settings, workdir in json.load(sys.stdin):
    gpt2_jax.finetune(config.changed(gpt2_jax.get_config("124m"), settings), workdir)
"""


def released_runs(folder, jobs):
    packed = subprocess.run(
        ["git", "archive", RELEASED, "gpt2_jax", "configs"], cwd=support.ROOT, capture_output=True
    )
    if packed.returncode:
        support.skip(f"this checkout lacks commit {RELEASED}")
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        archive.extractall(folder, filter="data")
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        input=json.dumps(jobs, default=str),
        cwd=folder,
        env=support.environment(PYTHONPATH=str(folder)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def test_its_runs_resume_with_the_same_losses(small, tmp_path, capsys):
    rows = [{"q": f"n {i} is", "a": " odd" if i % 2 else " even"} for i in range(200)]
    spaced = [{"q": row["q"] + " ", "a": row["a"].strip()} for row in rows]
    (other := tmp_path / "spaced.jsonl").write_text("\n".join(map(json.dumps, spaced)))
    (table := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    kinds = {
        "text": {"eval_every": 4},
        "prompts": {"corpus": table, "prompt_column": "q", "column": "a", "eval_every": 4},
    }
    # Adafactor turns the key bias's rounding noise into whole updates. SGD shows the batches alone.
    kinds["prompts"] |= {"name": "sgd", "learning_rate": 0.1}
    kinds["spaced"] = kinds["prompts"] | {"corpus": other}  # its space went to the prompt then
    kinds = {name: own | {"keep_checkpoints": 9} for name, own in kinds.items()}
    later = ("data.examples", "data.holdout")  # keys that it did not have
    jobs = [
        [{key: x for key, x in small.settings(own).items() if key not in later}, tmp_path / name]
        for name, own in kinds.items()
    ]
    released_runs(tmp_path / "code", jobs)

    for name, own in kinds.items():
        run = tmp_path / name
        theirs = runs.rows(run)
        for step in (6, 8):
            shutil.rmtree(run / f"checkpoints/{step}")
        small.finetune(run, **own)
        reread = "It goes on with today's" in capsys.readouterr().err
        assert reread == (name == "spaced") and len(runs.losses(run)) == 8
        if not reread:
            np.testing.assert_allclose(runs.losses(run), [row["loss"] for row in theirs], atol=1e-4)
            assert runs.rows(run)[-1]["val_loss"] == pytest.approx(theirs[-1]["val_loss"], abs=1e-4)
