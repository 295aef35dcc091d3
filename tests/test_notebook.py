"""CI also runs this on Colab's versions, where the notebook installs the wheel GPT2_JAX_WHEEL."""

import json
import os
import re
import subprocess
import sys

import jax
import pytest

from tests import runs, support


def execute(folder, *uploads, **fields):
    line = [sys.executable, support.ROOT / "tools/run_notebook.py", folder]
    line += [f"{name}={value!r}" for name, value in fields.items()]
    env = os.environ if "GPT2_JAX_WHEEL" in os.environ else support.environment()
    subprocess.run([*line, *(f"--upload={file}" for file in uploads)], env=env, check=True)
    cells = json.loads((folder / "finetune_gpt2.ipynb").read_text("utf-8"))["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    return "".join("".join(output.get("text", "")) for output in outputs)


def test_the_gpus_share_is_set_before_the_devices_open(monkeypatch):
    cells = json.loads((support.ROOT / "colab/finetune_gpt2.ipynb").read_text("utf-8"))["cells"]
    first = next(code for cell in cells if "import jax" in (code := "".join(cell["source"])))
    name, shares, devices = "XLA_PYTHON_CLIENT_MEM_FRACTION", [], jax.devices()
    monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(jax, "devices", lambda: shares.append(os.environ.get(name)) or devices)
    exec(first, {})
    assert shares[0] == "0.92"


@pytest.mark.slow
def test_the_notebook_trains_and_resumes_on_a_new_machine(small, tmp_path):
    fields = {"MODEL": str(small.model), "DATA": "upload", "SEQUENCE_LENGTH": 16, "LOOK_EVERY": 3}
    fields["PACKAGE"] = os.environ.get("GPT2_JAX_WHEEL", "")
    printed = execute(tmp_path / "first", small.corpus, STEPS=4, **fields)
    for words in ("No accelerator", "The run fits", "Sample at step 3", "Held-out loss at step 4"):
        assert words in printed
    assert [text[:3] for text in re.findall(r"Sample at step .*\n(.*)", printed)] == ["The"] * 3
    export = tmp_path / "google-drive/MyDrive/gpt2_jax_runs/run1/run1-step4-huggingface"
    assert (runs.tensors(export)["wte"] == runs.tensors(tmp_path / "first/runs/run1")["wte"]).all()

    printed = execute(tmp_path / "second", STEPS=6, EXPORT_TO="download", FORMAT="openai", **fields)
    assert "Resuming from step 4" in printed and "Downloading" in printed
    assert len(runs.losses(tmp_path / "second/runs/run1")) == 6
