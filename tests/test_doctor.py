import json
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest

from gpt2_jax import cli, doctor, runtime
from gpt2_jax.generation import batching
from gpt2_jax.model.hardware import Hardware
from gpt2_jax.training import checkup
from tests import support

pytestmark = pytest.mark.slow

RUNS = ("training", "validation", "sampling", "resuming", "layerwise step", "unsharded weights")


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def test_passes_here_with_no_download_and_leaves_nothing(tmp_path):
    env = {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1", "TMPDIR": str(tmp_path)}
    env["JAX_NUM_CPU_DEVICES"] = "2"
    report = json.loads(support.run("doctor", "--json", env=env, cwd=tmp_path).stdout)
    found = statuses(report)
    assert report["ok"] and report["versions"]["jax"] == jax.__version__
    assert found.pop("fused attention") == "skipped"
    for name in (*RUNS, "float16 attention", "speed"):
        assert found[name] == "ok"
    (memory,) = [check["figures"] for check in report["checks"] if check["name"] == "memory"]
    assert 0.3 < memory["measured_gib"] / memory["planned_gib"] < 2
    assert not list(tmp_path.glob("gpt2_jax*")) and not (tmp_path / "runs").exists()


@pytest.fixture
def without_runs(monkeypatch, one_device):
    """The runs take most of the time."""
    checks = checkup._checks
    runs = (*RUNS, "memory")
    monkeypatch.setattr(
        checkup, "_checks", lambda folder: (c for c in checks(folder) if not c[0].startswith(runs))
    )


def command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["doctor"])
    values = doctor.define_flags()
    cli.parse(values, sys.argv)
    with pytest.raises(SystemExit) as ended:
        doctor.main(values)
    return ended.value.code, capsys.readouterr().out


def test_fails_on_a_device_that_computes_wrongly(without_runs, monkeypatch, capsys):
    matmul = jnp.matmul

    def losing_bits(a, b, **options):
        return matmul(jax.lax.reduce_precision(a, 8, 10), b, **options)

    monkeypatch.setattr(jnp, "matmul", losing_bits)
    checkup._multiply.clear_cache()
    try:
        code, printed = command(monkeypatch, capsys)
    finally:
        checkup._multiply.clear_cache()
    assert code == 1 and printed.endswith("is broken.\n")
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("broken")] == [
        "float32"
    ]


def test_a_sample_that_does_not_compile_is_found_out(monkeypatch, one_device):
    def fail(*_, **__):
        raise RuntimeError("no top_k on this mesh")

    checks = checkup._checks
    monkeypatch.setattr(checkup, "_checks", lambda x: (c for c in checks(x) if c[0] == "sampling"))
    monkeypatch.setattr(batching.Generator, "pieces", fail)
    report = checkup.examine()
    assert not report["ok"] and "no top_k on this mesh" in checkup.text(report)


def test_wrong_validation_and_samples_are_broken():
    rows = [{"loss": 6.0, "start_val_loss": 6.0}, {"loss": 4.0, "val_loss": 2.0}]  # half is lost
    wrong = types.SimpleNamespace(usual=checkup.Outcome(rows, None), last_sample=lambda: "x" * 100)
    assert checkup._validation(wrong).status == checkup._sampling(wrong).status == "broken"


def test_a_fused_kernel_that_fails_is_only_a_warning(without_runs, monkeypatch):
    monkeypatch.setattr(Hardware, "offered_kernel", lambda *_: ("cudnn", "offered"))
    report = checkup.examine()
    assert report["ok"] and statuses(report)["fused attention"] == "warning"


def test_devices_that_do_not_open_still_give_a_report(monkeypatch, capsys):
    def fail():
        raise RuntimeError("TPU is already in use")

    monkeypatch.setattr(runtime, "start", fail)
    code, printed = command(monkeypatch, capsys)
    assert code == 1 and "already in use" in printed and f"jax {jax.__version__}" in printed


@pytest.mark.slow
def test_the_measured_peak_is_not_the_parents():
    held = bytes(range(256)) * 2**22
    code = "import jax, gpt2_jax.runtime as r; print(r.peak_memory(jax.devices()[0]))"
    peak = subprocess.check_output([sys.executable, "-c", code], env=support.environment())
    assert 2**25 < int(peak) < len(held)
