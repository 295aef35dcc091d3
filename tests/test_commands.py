import json
import socket
import subprocess
import sys

import pytest

import gpt2_jax
from gpt2_jax import config as config_lib
from tests import runs, support


@pytest.mark.parametrize(
    "flag, words",
    [
        ("--config.data.train=missing.txt", "missing.txt"),
        ("--config.data.train=empty.txt", "is empty"),
        ("--config.train.stepz=3", "Did you mean train.steps?"),
        ("--config.train.steps=many", "whole number"),
        ("--config.optimizer.learning_rate=nan", "learning_rate cannot be nan"),
        ("--config.model.source=999M", "no GPT-2 of size"),
        ("--config.model.source=someone/model", "the Hub cannot be reached"),
        ("--config.data.seq_len=2048", "longer than the model's context"),
        ("--config.mesh.data=3", "does not match"),
        ("--config=none", "There is no config"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, flag, words):
    (tmp_path / "empty.txt").touch()
    with socket.socket() as closed:  # bound, but not listening: there is no network
        closed.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        result = support.run("train", "--config=124m", flag, code=2, env=env, cwd=tmp_path)
    assert words in result.stderr and result.stderr.count("Error:") == 1 and not result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


@pytest.mark.parametrize("name", ["demo", "124m", "355m", "774M", "configs/1558m.py", "scratch"])
def test_every_preset_runs_with_any_optimizer_and_step(name):
    config = gpt2_jax.get_config(name)
    assert config.optimizer.learning_rate is config.optimizer.momentum is None
    config.memory.step = "layerwise"
    config_lib.checked(config)
    config.optimizer.clip_norm = 1
    with pytest.raises(gpt2_jax.UserError, match="cannot clip"):
        config_lib.checked(config)


def test_every_config_key_is_in_the_manual():
    manual = (support.ROOT / "docs/configuration.md").read_text()
    assert [key for key in config_lib.KEYS if f"`{key}`" not in manual] == []


def test_importing_touches_no_device():
    code = "from gpt2_jax import *; import jax; jax.config.update('jax_num_cpu_devices', 3)"
    subprocess.run([sys.executable, "-c", code], env=support.environment(), check=True)


def test_train_then_sample_evaluate_and_check(small, tmp_path):
    support.run("train", *small.flags(steps=40, save_every=0), cwd=tmp_path)
    run = tmp_path / "runs/124m"
    assert "step 400,000" in small.command(run, "--check_dataset", "--step=400000").stdout

    (prompts := tmp_path / "prompts.txt").write_text("the 🌍\ncat\n", encoding="utf-8")
    flags = [
        f"--model={run}",
        f"--prompts_file={prompts}",
        "--num_samples=2",
        "--seed=1",
        "--max_new_tokens=20",
        "--top_k=5",
    ]
    result = support.run(
        "sample", *flags, f"--output={tmp_path / 'a.jsonl'}", f"--corpus={small.corpus}"
    )
    samples = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert [s["prompt"] for s in samples] == ["the 🌍"] * 2 + [
        "cat"
    ] * 2 and "Sample 4: " in result.stderr
    printed = support.run("sample", *flags, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert (
        printed
        == "\n\n".join(s["text"] for s in samples).encode("ascii", "backslashreplace").decode()
        + "\n"
    )
    assert (
        "not tuned on dialogue" in support.run("sample", f"--model={run}", "--chat", code=2).stderr
    )

    scores = json.loads(
        support.run("evaluate", f"--model={run}", f"--data={small.corpus}", "--limit=3").stdout
    )
    assert scores["loss"] < runs.losses(run)[0] - 1 and (scores["stride"], scores["tokens"]) == (
        32,
        127,
    )


def test_chat_answers_each_line(small, tmp_path, one_device):
    talk = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok"}]}
    (corpus := tmp_path / "talk.jsonl").write_text((json.dumps(talk) + "\n") * 4)
    small.finetune(
        tmp_path / "run", corpus=corpus, steps=60, save_every=0, learning_rate=0.01
    ).save(tmp_path / "export")
    flags = [f"--model={tmp_path / 'export'}", "--chat", "--temperature=0", "--max_new_tokens=9"]
    answers = support.run("sample", *flags, input="hi\n\nhi\n").stdout.splitlines()
    assert answers[0] == "ok" and len(answers) == 2
