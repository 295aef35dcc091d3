"""Against a Hub of our own, on the loopback interface."""

import hashlib
import http.server
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants

from gpt2_jax.errors import UserError
from gpt2_jax.storage import hub
from gpt2_jax.weights.export import export
from gpt2_jax.weights.resolve import resolve
from tests.support import run
from tests.weights.models import (
    assert_identical,
    assert_refused,
    random_tensors,
    source_of,
    tensors_of,
)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        model, found, name = self.path[1:].partition("/resolve/main/")
        folder, body = self.server.root / model, b""
        self.server.requests.append((self.command, name))
        if self.server.failure:
            status, code = self.server.failure
        elif not found or not folder.is_dir():
            status, code = 401, "RepoNotFound"
        elif not (folder / name).is_file():
            status, code = 404, None if self.server.is_mirror else "EntryNotFound"
        else:
            status, code, body = 200, None, (folder / name).read_bytes()
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    failure, is_mirror, commit = None, False, "a" * 40

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.requests, self.url = root, [], f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, model, seed=0):
        export(source_of(random_tensors(seed=seed)), self.root / model, "huggingface", None, True)

    def downloads(self):
        return {name for command, name in self.requests if command == "GET" and name}

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Server(tmp_path / "hub")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.chdir(tmp_path)
    assert huggingface_hub.hf_hub_url("a/b", "c").startswith(server.url)
    server.publish("someone/poems")
    yield server
    server.stop()


@pytest.mark.parametrize("is_mirror", [False, True])
def test_only_what_is_needed_is_downloaded_and_then_serves_offline(server, is_mirror):
    server.is_mirror = is_mirror
    source = resolve("someone/poems")
    assert server.downloads() == {"config.json"}
    assert source.tokenizer().encode("the") == [257]
    assert server.downloads() == {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert_identical(tensors_of("someone/poems"), random_tensors())
    assert len(server.downloads()) == 4
    server.stop()
    assert resolve("someone/poems").tokenizer().encode("the") == [257]
    assert_identical(tensors_of("someone/poems"), random_tensors())


def test_a_model_that_was_uploaded_again_is_downloaded_again(server):
    tensors_of("someone/poems")
    server.publish("someone/poems", seed=1)
    server.commit = "b" * 40
    assert_identical(tensors_of("someone/poems"), random_tensors(seed=1))


def test_a_size_asks_the_hub_only_for_what_is_not_cached(server):
    server.publish("openai-community/gpt2-large")
    source = resolve("774M")
    assert server.requests == []
    source.tokenizer()
    assert server.downloads() == {"tokenizer.json"}
    server.requests.clear()
    assert resolve("124M").tokenizer().encode("the") == [257]
    assert server.requests == []


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (None, "The Hub has no model someone/else"),
        ((403, "GatedRepo"), "is gated"),
        ((503, None), "cannot be reached"),
    ],
)
def test_what_the_hub_refuses_is_told_without_retrying(server, failure, words):
    server.failure = failure
    assert_refused("someone/else", words)
    assert [name for _, name in server.requests if name] == ["config.json"]


def test_weights_that_are_not_cached_need_the_network(server):
    resolve("someone/poems")
    server.stop()
    with pytest.raises(hub.Unavailable, match="cannot be reached"):
        tensors_of("someone/poems")


def test_a_mistyped_path_is_not_a_network_problem(server, tmp_path):
    server.stop()
    (tmp_path / "runs").mkdir()
    with pytest.raises(UserError, match="no folder") as error:
        resolve("runs/peoms")
    assert "network" not in str(error.value)


def test_a_pickle_is_not_downloaded(server):
    folder = server.root / "someone/poems"
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused("someone/poems", "has no model.safetensors", "save_pretrained")
    assert "pytorch_model.bin" not in server.downloads()


def test_a_command_without_a_network_exits_2(server, tmp_path):
    server.stop()
    env = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
    result = run("convert", "--model=774M", "--format=openai", "--output=out", code=2, env=env)
    assert "cannot be reached" in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()
