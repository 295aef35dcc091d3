"""Kills a run in an emulated bucket again and again, and compares it with one on a disk.

python -m tools.checks.bucket --kills=20

The emulator is gcp-storage-emulator, on loopback. Each SIGKILL comes at a seeded request of the
run's: at its start, in a save, at a commit mark, in pruning or in a backup. The backup is in the
bucket too. At the end a checkpoint is damaged, and a new machine resumes from the backup.
"""

import argparse
import collections
import contextlib
import functools
import http.server
import logging
import multiprocessing
import os
import random
import re
import socket
import sys
import tempfile
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path

from gcp_storage_emulator.handlers import buckets, objects
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

from tools.checks.faults import outcome, train, write_inputs

RUN, BACKUP = "gs://bucket/run", "gs://bucket/backup"
# What a request of each phase looks like, and how many of them may pass before the kill.
PHASES = {
    "start": (r"GET .*run/checkpoints", 30),
    "save": (r"POST .*run/checkpoints/\d+/(weights|optimizer)/", 20),
    "commit": (r"POST .*run/checkpoints/\d+/commit_success", 0),
    "prune": (r"DELETE .*run/checkpoints/\d+/commit_success", 0),
    "backup": (r"POST .*backup/checkpoints/", 20),
}


def download_with_generation(request, response, storage, download=objects.download) -> None:
    """A real bucket sends this header, and TensorStore needs it to read an object again."""
    download(request, response, storage)
    if response.status < 300:
        found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = found["generation"]


@contextlib.contextmanager
def emulator(on_request: Callable[[str], None]) -> Iterator[None]:
    """Serves a bucket, and points every client at it or at a closed port."""

    class Handler(RequestHandler):
        def log_request(self, *args) -> None:
            on_request(urllib.parse.unquote(self.requestline))

    class Server(http.server.HTTPServer):
        request_queue_size = 256

        def handle_error(self, *args) -> None:
            if not isinstance(sys.exception(), ConnectionError):  # a killed client's
                super().handle_error(*args)

    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)  # it logs each 404
    objects.download = download_with_generation
    storage = Storage(use_memory_fs=True)
    buckets.create_bucket("bucket", storage)
    with (
        Server(("127.0.0.1", 0), functools.partial(Handler, storage)) as server,
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        url, nowhere = (f"127.0.0.1:{x.getsockname()[1]}" for x in (server.socket, closed))
        os.environ.update(
            STORAGE_EMULATOR_HOST=f"http://{url}",  # gcsfs and google-cloud-storage
            FSSPEC_GCS='{"token": "anon"}',
            GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # which would ask Google over gRPC
            EPATH_USE_TF="0",
            TENSORSTORE_GCS_HTTP_URL=f"http://{url}",
            TENSORSTORE_GCS_HTTP_VERSION="v1",
            TENSORSTORE_GCS_BACKEND="gcs",
            GOOGLE_AUTH_TOKEN_FOR_TESTING="anonymous",
            GOOGLE_APPLICATION_CREDENTIALS="/nonexistent",  # so Orbax makes no control client
            NO_GCE_CHECK="true",
            TPU_SKIP_MDS_QUERY="1",
            JAX_PLATFORMS="cpu",
            no_proxy="127.0.0.1",
            NO_PROXY="127.0.0.1",
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], nowhere),
            **dict.fromkeys(["https_proxy", "HTTPS_PROXY", "http_proxy"], f"http://{nowhere}"),
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class Killer:
    """Runs the trainer in a process of its own, and kills it when a request has been served."""

    def __init__(self) -> None:
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["gpt2_jax.training.trainer", "matplotlib.figure"])
        self.pattern = ""

    def on_request(self, line: str) -> None:
        if self.pattern and re.match(self.pattern, line):
            self.left -= 1
            if self.left < 0:
                self.process.kill()

    def run(self, pattern: str, spared: int, *args) -> None:
        self.process = self.context.Process(target=train, args=args)
        self.left = spared
        self.process.start()
        self.pattern = pattern
        self.process.join()
        self.pattern = ""
        if self.process.exitcode != -9:
            sys.exit(f"The run ended by itself, with {self.process.exitcode}.")


def trial(folder: Path, killer: Killer, kills: int, rng: random.Random) -> None:
    from gpt2_jax.checkpoint import files
    from gpt2_jax.checkpoint.run_folder import RunFolder

    write_inputs(folder)
    run, hits, uncommitted = RunFolder(RUN), collections.Counter[str](), 0
    for kill in range(kills):
        phase = ["save", "commit", "backup", "prune", "save", "start"][kill % 6]
        pattern, most = PHASES[phase]
        killer.run(pattern, rng.randint(0, most), folder, RUN, BACKUP, 10**6)
        hits[phase] += 1
        uncommitted += len(files.names(run.checkpoints)) > len(run.steps())
    steps = max(run.steps(), default=0) + 4
    train(folder, RUN, BACKUP, steps)
    if files.names(run.path / "damaged") or files.names(RunFolder(BACKUP).path / "damaged"):
        sys.exit("A kill left a damaged checkpoint.")
    train(folder, str(folder / "calm"), "", steps)
    if not outcome(folder / "calm") == outcome(RUN) == outcome(BACKUP):
        sys.exit("The runs differ.")

    (run.checkpoint(steps) / "weights/manifest.ocdbt").write_bytes(b"damage")
    train(folder, RUN, "", steps)
    train(folder, str(folder / "new"), BACKUP, steps)
    if files.names(run.path / "damaged") != [str(steps)]:
        sys.exit("The damaged checkpoint was not set aside.")
    if not outcome(folder / "calm") == outcome(RUN) == outcome(folder / "new"):
        sys.exit("The runs differ after damage, or on a new machine.")
    print(
        f"identical over {steps} updates after {kills} kills, during {dict(hits)}; "
        f"{uncommitted} left a step without its commit mark"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args, killer = parser.parse_args(), Killer()
    with tempfile.TemporaryDirectory() as folder, emulator(killer.on_request):
        trial(Path(folder), killer, args.kills, random.Random(args.seed))


if __name__ == "__main__":
    main()
