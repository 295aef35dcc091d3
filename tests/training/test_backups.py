"""The backup is as safe as the run, and each mends the other."""

# ruff: noqa: F811

import os
import shutil
import threading

import numpy as np
import pytest

from gpt2_jax import UserError
from gpt2_jax.checkpoint import checkpoint, files
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.training import backups, saving
from gpt2_jax.training.folders import RunFolders
from tests import runs
from tests.training.saved_runs import contents, finished, saver_parts  # noqa: F401

pytestmark = [pytest.mark.usefixtures("one_device"), pytest.mark.slow]


@pytest.fixture
def pair(finished, tmp_path):
    return [shutil.copytree(finished / name, tmp_path / name) for name in ("run", "backup")]


def cut_short(step):
    os.truncate(runs.largest_file(step), 1000)


def test_a_new_machine_resumes_from_the_backup(small, finished, pair, tmp_path):
    backup = pair[1]
    (backup / "extras").mkdir()
    (backup / "extras/scores").write_text("kept")
    with open(runs.largest_file(backup / "checkpoints/2"), "rb") as deleted:
        small.finetune(tmp_path / "new", backup_dir=backup)
        assert deleted.read() == b""  # so it takes no room in Drive's trash
    assert (tmp_path / "new/extras/scores").read_text() == "kept"
    for run in (tmp_path / "new", backup):
        runs.assert_same_run(run, finished / "whole")
    with pytest.raises(UserError, match="backup of another run"):
        small.finetune(shutil.copytree(finished / "whole", tmp_path / "other"), backup_dir=backup)


def test_the_backup_stands_in_for_damage_and_is_checked_too(small, finished, pair, capsys):
    run, backup = pair
    for step in (run / "checkpoints/4", run / "checkpoints/2", backup / "checkpoints/4"):
        cut_short(step)
    small.finetune(run, backup_dir=backup)
    assert "Resuming from step 2" in capsys.readouterr().err and (backup / "damaged/4").is_dir()
    runs.assert_same_run(backup, finished / "whole")


@pytest.mark.parametrize("side", [0, 1], ids=["run", "backup"])
def test_each_side_is_mended_from_the_other(small, finished, pair, side):
    hurt = pair[side]
    cut_short(hurt / "checkpoints/4")
    for name in ("run.json", "metrics.jsonl", "tokenizer/tokenizer.json"):
        os.truncate(hurt / name, 150)
    small.finetune(pair[0], steps=4, backup_dir=pair[1])
    for folder in pair:
        checkpoint.verify(RunFolder(folder).checkpoint(4))
        runs.assert_same_run(folder, finished / "run")
        assert contents(folder / "tokenizer") == contents(finished / "run/tokenizer")


def test_the_record_of_another_run_mends_nothing(small, pair, tmp_path):
    small.finetune(other := tmp_path / "other", steps=2, learning_rate=1e-3)
    runs.flip_byte(other / "run.json")
    before = contents(other)
    with pytest.raises(UserError, match="run.json"):
        small.finetune(other, backup_dir=pair[1])
    assert contents(other) == before


def test_a_fork_is_noticed_and_both_are_kept(small, pair, tmp_path, capsys):
    (one, backup), two = pair, shutil.copytree(pair[0], tmp_path / "two")
    small.finetune(one, steps=6, allow_changes=True, learning_rate=1e-3)
    small.finetune(two, backup_dir=backup)
    theirs = contents(backup)
    small.finetune(one, steps=10, learning_rate=1e-3, backup_dir=backup)
    printed = capsys.readouterr().err
    assert "has forked" in printed and "Resuming from step 6" in printed
    assert theirs.items() <= contents(backup).items()
    runs.assert_same_run(backup / "forks/1", one)
    runs.assert_same_run(backup, two)


def test_the_run_folder_vanishes_during_a_backup(small, finished, pair, monkeypatch):
    (run, backup), copy, copied = pair, files.copy, []

    def vanishing(file, target):
        copied.append(target)
        if len(copied) == 4:
            shutil.rmtree(run)
        copy(file, target)

    before = contents(backup / "checkpoints")
    with monkeypatch.context() as patch, pytest.raises(UserError):
        patch.setattr(files, "copy", vanishing)
        small.finetune(run, save_every=0, backup_dir=backup)
    assert len(copied) == 4 and contents(backup / "checkpoints") == before
    small.finetune(run, backup_dir=backup)
    runs.assert_same_run(run, finished / "whole")


def test_the_best_always_stays_and_the_older_while_there_is_room(
    saver_parts, tmp_path, monkeypatch
):
    (run, save), mirror, clock = saver_parts(tmp_path), RunFolder(tmp_path / "backup"), [0]
    saver, keeper = (
        saving.Saver(RunFolders(run), 1),
        backups.Backups(RunFolders(run, mirror), lambda: clock[0]),
    )

    def kept_after(step, val_loss, seconds):
        clock[0] += seconds
        save(saver, step, val_loss)
        saver.wait()
        keeper.back_up()
        return mirror.steps()

    save(saver, 1, 1.0)
    assert kept_after(2, 2.0, 60) == [2, 1]
    assert kept_after(3, 2.0, 60) == [3, 2, 1]
    assert kept_after(4, 2.0, 0) == [4, 3, 2, 1]  # 3 has had no time to be uploaded
    assert kept_after(5, 2.0, 60) == [5, 4, 1]

    new = RunFolder(tmp_path / "new")
    with RunFolders(new, mirror).claimed():
        RunFolders(new, mirror).newest_whole(checkpoint.verify)
    assert new.steps() == [5, 1] and new.best() == 1

    monkeypatch.setattr(backups, "_has_room", lambda place, size: len(place.steps()) < 2)
    assert kept_after(6, 2.0, 60) == [6, 1]
    assert kept_after(7, 0.5, 60) == [7, 1]
    assert kept_after(8, 2.0, 60) == [8, 7]
    monkeypatch.setattr(backups, "_has_room", lambda place, size: len(place.steps()) < 3)
    assert kept_after(9, 2.0, 60) == [9, 8, 7]
    save(saver, 10, 0.1)  # a best that is no longer the newest when the backup comes
    assert kept_after(11, 2.0, 60) == [11, 10, 7]
    saver.close()


@pytest.mark.parametrize("only_best", [True, False], ids=["new bests", "a slow upload"])
def test_the_rate_is_bounded_but_the_end_is_backed_up(
    saver_parts, tmp_path, monkeypatch, only_best
):
    (run, save), mirror = saver_parts(tmp_path), RunFolder(tmp_path / "backup")
    back_up, made, done = backups.Backups.back_up, [], threading.Event()
    monkeypatch.setattr(backups, "UPLOAD_BYTES_A_SECOND", np.inf if only_best else 100)
    monkeypatch.setattr(
        backups.Backups,
        "back_up",
        lambda self: (back_up(self), made.append(mirror.steps()[0]), done.set()),
    )
    saver = saving.Saver(RunFolders(run, mirror), 1)
    for step in (1, 2, 3, 4):
        save(saver, step, 1 / step, only_best=only_best)
        assert done.wait(60)
    saver.close()
    assert made == [1, 4]


def test_step_0_is_backed_up_only_if_it_ends_as_the_best(saver_parts, tmp_path):
    (run, save), mirror = saver_parts(tmp_path), RunFolder(tmp_path / "backup")
    saver = saving.Saver(RunFolders(run, mirror), 2)
    for step in (0, 1):
        save(saver, step, 1.0 + step)
    runs.wait_for(mirror.steps)
    assert mirror.steps() == [1]
    saver.close()
    assert mirror.steps() == run.steps() == [1, 0] and mirror.best() == 0


def test_what_drive_renamed_is_found_or_named(small, finished, pair, tmp_path, capsys):
    backup = pair[1]
    (backup / "checkpoints/4").rename(backup / "checkpoints/4 (1)")
    backup.rename(renamed := tmp_path / "backup (1)")
    with pytest.raises(UserError, match=r"backup \(1\) does"):
        small.finetune(tmp_path / "new", backup_dir=backup)
    small.finetune(tmp_path / "new", steps=4, backup_dir=renamed)
    assert "4 (1)" in capsys.readouterr().err
    runs.assert_same_run(tmp_path / "new", finished / "run")


def test_an_unmounted_drive_is_no_backup(small, tmp_path):
    with pytest.raises(UserError, match="not mounted"):
        small.finetune(tmp_path / "run", backup_dir=tmp_path / "drive/MyDrive/poems")
    assert not os.listdir(tmp_path)
