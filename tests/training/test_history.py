import json
import threading

import numpy as np

from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.training.history import History, curves, read_rows
from tests import runs


def test_what_is_no_finite_number_becomes_null_and_other_files_stay(tmp_path):
    lines = [
        '{"step": 1, "loss": NaN, "val_loss": Infinity, "note": "text", "big": 1' + "0" * 400 + "}",
        '{"step": NaN}',
        '{"step": 1e999}',
        "[2]",
        '{"step": 2, "loss": 1.5}',
        '{"step": 3, "loss": 1.0}',
    ]
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    (tmp_path / "tensorboard").mkdir()
    for name in ("notes.txt", "events.out.tfevents.1.laptop", "events.out.tfevents.1.run"):
        (tmp_path / "tensorboard" / name).write_text("earlier")
    History(RunFolder(tmp_path), 2).close()
    first = {"step": 1, "loss": None, "note": None, "big": None}
    assert runs.rows(tmp_path) == [first, {"step": 2, "loss": 1.5}]
    kept = [file.name for file in tmp_path.glob("tensorboard/*") if file.read_bytes() == b"earlier"]
    assert sorted(kept) == ["events.out.tfevents.1.laptop", "notes.txt"]


def test_no_update_waits_for_the_disk_and_a_save_does(tmp_path, monkeypatch):
    free, append, run = threading.Event(), History._append, RunFolder(tmp_path)
    monkeypatch.setattr(History, "_append", lambda *given: free.wait(60) and append(*given))
    history, rows = History(run, 0), [{"step": step, "loss": 1 / step} for step in range(1, 99)]
    for row in rows:
        history.add(row)
    assert read_rows(run, 99) == []
    free.set()
    history.secure(final=False)
    assert list(map(json.loads, run.metrics.read_text().splitlines())) == rows
    history.close()


def test_the_plot_begins_before_training_and_averages_a_long_curve():
    rows = [{"step": step, "loss": 2.0 * step} for step in range(1, 5001)]
    rows[0]["start_val_loss"], rows[9]["val_loss"] = 4.0, 3.0
    found = curves(rows)
    assert found["validation"].tolist() == [[0, 4], [10, 3]]
    assert found["training"][[0, -1], 0].tolist() == [2, 4999.5]
    np.testing.assert_allclose(found["training"][:, 1], 2 * found["training"][:, 0])
