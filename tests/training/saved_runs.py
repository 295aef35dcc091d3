"""Runs that tests of saving start from."""

import shutil

import jax
import jax.numpy as jnp
import pytest

from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.step.state import abstract_state
from gpt2_jax.training import saving

_MADE = {}


@pytest.fixture
def finished(small, one_device, tmp_path_factory):
    """A folder with a `run` of 4 updates and its `backup`, and a run `whole` of 8. Copy them."""
    if not _MADE:
        folder, save = tmp_path_factory.mktemp("finished"), saving.Saver.save

        def noting_the_config(saver, step_config, *args, **options):
            _MADE["step_config"] = step_config
            save(saver, step_config, *args, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(saving.Saver, "save", noting_the_config)
            small.finetune(folder / "run", steps=4, backup_dir=folder / "backup")
        small.finetune(folder / "whole")
        _MADE["folder"] = folder
    return _MADE["folder"]


@pytest.fixture
def saver_parts(finished):
    """Makes a run without checkpoints, and a function that saves any step without training."""

    def make(folder):
        left_out = shutil.ignore_patterns("checkpoints")
        run = RunFolder(shutil.copytree(finished / "run", folder / "run", ignore=left_out))

        def save(saver, step, val_loss=None, validation=None, **options):
            shapes = abstract_state(save.step_config)
            state = jax.tree.map(lambda x: jnp.full(x.shape, step, x.dtype), shapes)
            facts = {"val_loss": val_loss, "validation": validation or run.record()["validation"]}
            saver.save(save.step_config, state, facts, **options)
            return state

        save.step_config = _MADE["step_config"]
        return run, save

    return make


def contents(folder):
    """Every file but the lock."""
    found = [path for path in folder.rglob("*") if path.is_file() and path.name != ".lock"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}
