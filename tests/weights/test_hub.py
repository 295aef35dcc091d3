"""Against a Hub of our own, on the loopback interface."""

import hashlib
import http.server
import re
import shutil
import threading
import types
import urllib.parse

import huggingface_hub
import pytest
from huggingface_hub import constants

from gpt2_jax import retrying, tokenizer
from gpt2_jax.errors import Damaged, UserError
from gpt2_jax.weights import hub
from gpt2_jax.weights.export import export
from gpt2_jax.weights.resolve import resolve
from tests.support import run
from tests.tokenizer.folders import KINDS, saved
from tests.weights.models import (
    assert_identical,
    assert_refused,
    random_tensors,
    source_of,
    tensors_of,
)

_ABSENT = 404, "EntryNotFound"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        model, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = map(urllib.parse.unquote, rest.partition("/"))
        folder, body, server = self.server.root / model, b"", self.server
        branch = folder if revision == "main" else folder / revision
        server.requests.append((self.command, name))
        if statuses := server.busy.get((self.command, name)):
            status, code = statuses.pop(), None
        elif server.failure:
            status, code = server.failure
        elif not folder.is_dir():
            status, code = 401, "RepoNotFound"
        elif not branch.is_dir():
            status, code = 404, "RevisionNotFound"
        elif not (branch / name).is_file():
            status, code = (server.mirrors_answer, None) if server.mirrors_answer else _ABSENT
        else:
            status, code, body = 200, None, (branch / name).read_bytes()
        as_blob = hashlib.sha1(b"blob %d\0" % len(body) + body)
        etag = (as_blob if name.endswith(".json") else hashlib.sha256(body)).hexdigest()
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        if status == 429:
            self.send_header("Retry-After", server.retry_after)
        self.send_header("X-Repo-Commit", server.commit if revision == "main" else "c" * 40)
        self.send_header("ETag", f'"{etag if server.has_digests else etag[:12]}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body[::-1] if server.garbles else body

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    failure, mirrors_answer, commit, retry_after = None, None, "a" * 40, "7"
    has_digests, garbles = True, False

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.requests, self.url = root, [], f"http://127.0.0.1:{self.server_port}"
        self.busy = {}  # the statuses that a request gets before it is served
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
    monkeypatch.setenv("GPT2_JAX_CACHE", str(tmp_path / "ours"))
    server.waits = []
    monkeypatch.setattr(retrying, "time", types.SimpleNamespace(sleep=server.waits.append))
    monkeypatch.chdir(tmp_path)
    assert huggingface_hub.hf_hub_url("a/b", "c").startswith(server.url)
    server.publish("someone/poems")
    yield server
    server.stop()


@pytest.mark.parametrize("mirrors_answer", [None, 404, 403])
def test_only_what_is_needed_is_downloaded_and_then_serves_offline(server, mirrors_answer):
    server.mirrors_answer = mirrors_answer
    source = resolve("someone/poems")
    assert server.downloads() == {"config.json"}
    assert source.tokenizer().encode("the") == [257]
    assert not server.downloads() & {"vocab.json", "merges.txt", "model.safetensors"}
    assert_identical(tensors_of("someone/poems"), random_tensors())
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


def test_a_pickle_is_downloaded_only_where_there_is_no_safetensors(server):
    folder = server.root / "someone/poems"
    (folder / "pytorch_model.bin").write_bytes(b"cbuiltins\nprint\n.")
    shutil.copytree(
        folder, server.root / "someone/pickled", ignore=shutil.ignore_patterns("model.*")
    )
    tensors_of("someone/poems")
    assert "pytorch_model.bin" not in server.downloads()
    assert_refused("someone/pickled", "pytorch_model.bin names builtins.print")


@pytest.mark.slow
def test_a_command_without_a_network_exits_2(server, tmp_path):
    server.stop()
    env = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
    result = run("convert", "--model=774M", "--format=openai", "--output=out", code=2, env=env)
    # Without a driver, JAX 0.7's GPU plugin logs some lines of its own.
    (line,) = [x for x in result.stderr.splitlines() if not re.search("absl::|cudart_stub", x)]
    assert "cannot be reached" in line
    assert not (tmp_path / "out").exists()


def test_a_busy_hub_is_asked_again(server):
    server.busy = {("HEAD", "config.json"): [503, 429, 502], ("GET", "model.safetensors"): [503]}
    assert_identical(tensors_of("someone/poems"), random_tensors())
    assert server.waits == [1, 7, 4, 1]


@pytest.mark.parametrize(("retry_after", "waits"), [("soon", [1, 2, 4, 8, 16]), ("86400", [])])
def test_waiting_has_an_end(server, retry_after, waits):
    server.failure, server.retry_after = (429, None), retry_after
    assert_refused("someone/poems", "too busy", "429")
    assert server.waits == waits


def test_what_is_cached_does_not_wait_for_a_busy_hub(server):
    resolve("someone/poems").tokenizer()
    tensors_of("someone/poems")
    server.failure = 503, None
    assert resolve("someone/poems").tokenizer().encode("the") == [257]
    assert_identical(tensors_of("someone/poems"), random_tensors())
    assert server.waits == []


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("kind", ["link", "copy", "no digest"])
def test_a_damaged_download_is_replaced(server, monkeypatch, capsys, name, kind):
    monkeypatch.setattr(hub, "ALWAYS_CHECKED_BYTES", 2000)
    server.has_digests = kind != "no digest"
    path = hub.Repository("someone/poems").fetch(name)
    content = path.read_bytes()
    if kind == "copy":  # as on a disk without links
        path.unlink()
    path.write_bytes(content[:-1] + b"?" * server.has_digests)
    assert hub.Repository("someone/poems").fetch(name).read_bytes() == content
    assert "is damaged. Downloading it again" in capsys.readouterr().err


def test_damage_that_cannot_be_mended_is_told(server):
    repository = hub.Repository("someone/poems", unchanging=True)
    repository.fetch("tokenizer.json").write_bytes(b"")
    assert repository.cached("tokenizer.json") is None
    server.garbles = True
    with pytest.raises(Damaged, match="other content than the Hub announces"):
        repository.fetch("tokenizer.json")
    server.stop()
    with pytest.raises(Damaged, match=r"damaged.*cannot be reached"):
        hub.Repository("someone/poems").fetch("tokenizer.json")


def test_a_revision(server):
    server.publish("someone/poems/refs/pr/1", seed=1)
    assert_refused("someone/poems@refs/pr/2", "no revision refs/pr/2")
    for _ in ("online", "offline"):
        assert_identical(tensors_of("someone/poems@refs/pr/1"), random_tensors(seed=1))
        assert_identical(tensors_of("someone/poems"), random_tensors())
        server.stop()
    assert not any(map(hub.is_id, ["a/b@", "a/b@../c", "a/b@/c", "a b@c"]))


@pytest.mark.parametrize("kind", ["pair, added", "word pieces", "T5's, named", "learned"])
def test_a_tokenizer_comes_with_all_its_files(server, kind):
    if kind == "learned":
        files = tokenizer.train_sentencepiece(["a b ab"], 263).huggingface_files()
    else:
        files = KINDS[kind]() | {"generation_config.json": {"top_k": 2}}
    expected = tokenizer.load(saved(server.root / "someone/words", files))
    found = tokenizer.load(hub.Repository("someone/words").tokenizer_folder())
    assert found.files() == expected.files()
