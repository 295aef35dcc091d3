import dataclasses
import json

import pytest

import gpt2_jax
from gpt2_jax import config as config_lib
from gpt2_jax.model.shape import Shape
from gpt2_jax.planning import advice, candidates, measure, plans, targets
from tests import support

SHAPE = Shape(n_layer=9, n_head=2, n_embd=128, n_ctx=256, n_vocab=1000)


def config(**changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    basis = {
        "data.seq_len": 256,
        "train.batch_size": 16,
        "train.eval_every": 0,
        "train.sample_every": 0,
    }
    return config_lib.changed(gpt2_jax.get_config("124m"), basis | changes)


def with_limit(limit):
    return dataclasses.replace(targets.present(), limit=int(limit))


@pytest.mark.parametrize("step", ["standard", "layerwise"])
def test_takes_the_largest_micro_batch_that_fits(one_device, monkeypatch, step):
    fixed = {"memory__step": step, "memory__remat": "full", "memory__keep_every": 1}
    plan = plans.make_plan(config(train__micro_batch_size=4, **fixed), SHAPE, targets.present())
    need = sum(plan.resident.values()) + plan.passing["update"]
    compiled, compile_step = [], measure.step
    monkeypatch.setattr(measure, "step", lambda *args: compiled.append(1) or compile_step(*args))
    chosen = plans.make_plan(config(**fixed), SHAPE, with_limit(need / 0.95 + 4e6))
    assert chosen.recipe.micro_batch_size == 4 and chosen.fits and len(compiled) <= 4


def test_a_large_batch_keeps_fewer_block_inputs(one_device):
    asked = config(memory__step="layerwise", train__batch_size=512, train__micro_batch_size=1)
    roomy = plans.make_plan(asked, SHAPE, targets.present())
    tight = plans.make_plan(asked, SHAPE, with_limit(roomy.peak))
    assert roomy.recipe.keep_every == 1 < tight.recipe.keep_every and tight.peak < roomy.peak


def test_the_peak_covers_validation_and_sampling(one_device, small, capsys):
    fields = gpt2_jax.check_fit(small.config(eval_every=1, sample_every=1))
    assert fields["fits"] and fields["method"] == "compiler" and "fits" in capsys.readouterr().out
    assert set(fields["passing_gib"]) == {"update", "validation", "sampling", "saving"}


@pytest.mark.parametrize("preset", ["774m", "1558m"])
def test_the_presets_fit_a_t4_by_the_estimate(preset):
    fields = gpt2_jax.check_fit(gpt2_jax.get_config(preset), device="T4")
    assert (fields["fits"], fields["method"], fields["compute"]) == (True, "estimate", "float16")


def test_advice_is_the_least_drastic_that_fits():
    shape, asked = Shape(48, 25, 1600), config(data__seq_len=1024, optimizer__clip_norm=1.0)
    layerwise = ["--config.memory.step=layerwise", "--config.optimizer.clip_norm=0.0"]
    assert advice.advise(asked, shape, targets.estimated_gpu("a", 16))[0] == layerwise
    narrow = [*layerwise, "--config.precision.weights=bfloat16"]
    assert advice.advise(asked, shape, targets.estimated_gpu("a", 6))[0] == narrow
    assert advice.advise(asked, shape, targets.estimated_gpu("a", 2)) is None


def test_any_batch_is_covered_on_any_mesh():
    for size in (1, 7, 8, 30):
        for recipe in candidates.candidates(
            config(train__batch_size=size), SHAPE, targets.present()
        ):
            assert (recipe.passes - 1) * recipe.pass_rows < size <= recipe.passes * recipe.pass_rows


def test_a_run_that_cannot_fit_is_refused_before_any_download(tmp_path):
    offline = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    flags = [
        "--config=355m",
        "--config.train.batch_size=256",
        "--config.train.micro_batch_size=256",
    ]
    flags += ["--config.train.sample_every=0", "--config.memory.remat=none"]
    printed = support.run("train", *flags, code=3, env=offline, cwd=tmp_path).stderr
    assert "does not fit" in printed and not (tmp_path / "runs").exists()
    advised = printed.splitlines()[-1].split()
    assert json.loads(support.run("plan", *flags, *advised, "--json", env=offline).stdout)["fits"]


def test_1558m_fits_a_v5e_by_the_tpu_compiler():
    support.oracle("libtpu")
    flags = ["--config=1558m", "--device=v5e-1", "--json"]
    fields = json.loads(support.run("plan", *flags).stdout)
    assert (fields["fits"], fields["method"], fields["attention"]) == (True, "compiler", "splash")
    assert fields["resident_gib"]["weights"] < fields["peak_gib"] <= 15
