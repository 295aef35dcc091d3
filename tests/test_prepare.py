"""The `prepare` command."""

import subprocess
import time

import numpy as np
import pytest

from gpt2_jax import prepare
from gpt2_jax.errors import UserError
from tests.data.helpers import byte_tokenizer, save_byte_vocabulary, write
from tests.support import command_line, environment, run


@pytest.fixture
def model(tmp_path):
    return f"--model={save_byte_vocabulary(tmp_path / 'vocabulary')}"


@pytest.mark.slow
def test_writes_nanogpts_format(tmp_path, shared):
    write(tmp_path / "in/a.csv", "id;body\n1;hello world\n2;🌍\n".encode("utf-16"))
    args = ["--data=.", "--column=body", "--encoding=utf-16", f"--model={shared / 'checkpoints'}"]
    for _ in range(2):  # the second time, its own output lies in the folder
        result = run("prepare", *args, cwd=tmp_path / "in")
        ids = np.fromfile(tmp_path / "in/tokens.bin", "<u2").tolist()
        assert ids == [31373, 995, 50256, 8582, 234, 235, 50256]
        assert result.stdout == "Wrote 7 tokens of 2 document(s) to tokens.bin\n"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "--data=FILE"),
        (["--data=missing.txt"], "no file or folder missing.txt"),
        (["--data=a.txt", "--documents=words"], "file, lines, paragraphs"),
        (["--data=a.txt", "--output=a.txt"], "ends in .bin"),
        (["--data=tokens.bin"], "is the input too"),
        (["--data=bad.jsonl"], "bad.jsonl, line 2"),
        (["--data=a.txt", "--model=large"], "at most 65,536"),
    ],
)
def test_a_mistake_leaves_the_output_as_it_was(tmp_path, monkeypatch, model, args, message):
    save_byte_vocabulary(tmp_path / "large", 65_537)
    write(tmp_path / "a.txt", "text")
    write(tmp_path / "bad.jsonl", '"text"\n{')
    output = write(tmp_path / "tokens.bin", b"\1\0")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        prepared(model, *args)
    assert output.read_bytes() == b"\1\0"
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_a_mistake_exits_2_before_any_download(tmp_path):
    file = write(tmp_path / "a.txt", "")
    result = run("prepare", f"--data={file}", code=2, env={"HF_HUB_OFFLINE": "1"})
    assert "a.txt is empty" in result.stderr


def prepared(*args):
    values = prepare.define_flags()
    values(["prepare", *args])
    prepare.main(values)


@pytest.mark.parametrize("data", ["in", "in/*"])
def test_the_output_replaces_its_own_last_version_and_no_input(tmp_path, monkeypatch, model, data):
    monkeypatch.chdir(tmp_path)
    mine = write(tmp_path / "in/mine.bin", b"\1\0")
    (tmp_path / "link.bin").symlink_to(mine)
    for text in ("a", "b"):
        write(tmp_path / "in/a.txt", text)
        prepared(model, f"--data={data}", "--output=in/out.bin")
        expected = [*byte_tokenizer().encode(text), 256, 1, 256]
        assert np.fromfile("in/out.bin", "<u2").tolist() == expected
    weights = write(tmp_path / "vocabulary/pytorch_model.bin", b"\1\0")
    for output in ("in/mine.bin", "link.bin", weights):
        with pytest.raises(UserError, match="the input"):
            prepared(model, f"--data={data}", f"--output={output}")
    assert mine.read_bytes() == weights.read_bytes() == b"\1\0"


@pytest.mark.slow
def test_after_a_kill_two_processes_share_one_new_cache(tmp_path, model):
    line, root = "a line of some words\n", tmp_path / "cache"
    data = write(tmp_path / "a.txt", line * 120_000)

    def start(name):
        args = [model, f"--data={data}", f"--cache_dir={root}", f"--output={tmp_path / name}"]
        return subprocess.Popen(command_line("prepare", *args), env=environment())

    killed = start("killed.bin")
    while not list(root.glob(".*/tokens.bin")):
        assert killed.poll() is None
        time.sleep(0.01)
    killed.kill()
    killed.wait()
    assert not (tmp_path / "killed.bin").exists()
    assert [process.wait() for process in [start("a.bin"), start("b.bin")]] == [0, 0]
    expected = byte_tokenizer().encode(line) * 120_000 + [256]
    for name in ("a.bin", "b.bin"):
        assert np.array_equal(np.fromfile(tmp_path / name, "<u2"), expected)
    assert len({path.name for path in root.iterdir() if path.is_dir()} - {"digests"}) == 1
