"""Makes each file operation of a run fail in turn, as SQLite tests its journal.

python -m tools.checks.faults               every point
python -m tools.checks.faults --sample=12   a seeded sample

A point is a call to the C library on a file (see faults.c, which needs Linux and `cc`). It fails
with EIO, ENOSPC or EACCES where the system could give that, and keeps failing; or the run is
killed there. The run may end only with a UserError. Then the same command must finish bit for
bit, having lost at most one interval, with nothing set aside and the user's files unchanged.
"""

import argparse
import collections
import contextlib
import ctypes
import errno
import io
import itertools
import json
import os
import pydoc_data.topics
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

FAULTS = {"EIO": errno.EIO, "ENOSPC": errno.ENOSPC, "EACCES": errno.EACCES, "kill": -1}
CALLS = {  # a kill before a call that changes nothing is a kill at the next that does
    "EIO": "stat list open read create write sync mkdir rename empty delete",
    "ENOSPC": "create write sync mkdir rename",
    "EACCES": "stat list open create mkdir rename delete",
    "kill": "create write mkdir rename empty delete",
}
INTERVAL = 2
# The step that it starts from, the folders that it finds, and the points that are new in it.
SCENES = {
    "start": (0, [], r"^(?!.*checkpoints/)"),
    "resume": (4, ["run", "backup"], ""),
    "new machine": (4, ["backup"], r"^(?!.*checkpoints/\.?[26])"),
}
PLANTED = ["notes.partial-1.txt", ".notes.partial-0123abcd", "mine.orbax-checkpoint-tmp/a"]
PLANTED_IN_A_RUN = ["checkpoints/mine.partial-1", "samples/mine.txt", "tensorboard/mine.txt"]


def make_trials_cheap() -> None:
    """Plans once, draws no plot, and lets each save and backup end before the next update."""
    import matplotlib.figure

    from gpt2_jax.planning import plans

    make_plan, made = plans.make_plan, {}

    def remembered(config, shape, target, tries=plans.MOST_TRIES, **options):
        if tries not in made:
            made[tries] = make_plan(config, shape, target, tries, **options)
        return made[tries]

    def replace(owner, name, value):
        mock.patch.object(owner, name, value).start()  # fails if the name has gone

    replace(plans, "make_plan", remembered)
    replace(matplotlib.figure.Figure, "savefig", lambda _, file, **options: file.write(b"a plot"))

    from gpt2_jax.checkpoint import files
    from gpt2_jax.training import backups, saving

    replace(files, "PAUSES", (0,))
    replace(backups, "UPLOAD_BYTES_A_SECOND", float("inf"))
    request, save = backups.Backups.request, saving.Saver.save

    def request_and_wait(self, *args, **options):
        request(self, *args, **options)
        self._worker.submit(int).result()

    def save_and_wait(self, *args, **options):
        save(self, *args, **options)
        self.wait()

    replace(backups.Backups, "request", request_and_wait)
    replace(saving.Saver, "save", save_and_wait)


def write_inputs(folder: Path) -> None:
    from gpt2_jax import tokenizer

    texts = list(pydoc_data.topics.topics.values())[:10]
    (folder / "corpus.txt").write_text("".join(texts))
    (folder / "tokenizer").mkdir()
    for name, content in tokenizer.train_sentencepiece(texts, 400).files().items():
        (folder / "tokenizer" / name).write_bytes(content)


def train(folder: Path, workdir: str, backup: str, steps: int, keep: int = 2) -> int:
    """Trains a tiny model on what `write_inputs` wrote. Returns how many updates that took."""
    from gpt2_jax import config as config_lib
    from gpt2_jax.training import trainer

    settings = {
        "model.n_layer": 1,
        "model.n_head": 1,
        "model.n_embd": 8,
        "model.dropout": 0.1,
        "model.tokenizer": str(folder / "tokenizer"),
        "data.train": str(folder / "corpus.txt"),
        "data.seq_len": 8,
        "train.batch_size": 2,
        "memory.step": "standard",
        "precision.weights": "float32",
        "train.steps": steps,
        "train.save_every": INTERVAL,
        "train.keep_checkpoints": keep,
        "train.eval_every": 0,
        "train.sample_every": 0,
        "train.backup_dir": backup,
        "optimizer.name": "sm3",
        "optimizer.schedule": "constant",
        "optimizer.warmup_steps": 1,
    }
    config, rows = config_lib.load("scratch").changed(settings), []
    with contextlib.redirect_stderr(io.StringIO()):
        trainer.train(config, workdir, on_update=rows.append)
    return len(rows)


class Bench:
    def __init__(self, folder: Path, shim: ctypes.CDLL) -> None:
        self.folder, self.shim, self.disk = folder, shim, folder / "disk"
        shim.faults_seen.restype = ctypes.c_char_p
        write_inputs(folder)
        self.expected, self.recovered = {}, set()
        for steps in (2, 4, 6):
            self.train(steps)
            shutil.copytree(self.disk, folder / str(steps))
        shutil.rmtree(self.disk)
        self.train(6)  # never stopped
        self.expected = {2: outcome(folder / "2/run"), 6: outcome(self.disk / "run")}

    def train(self, steps: int) -> int:
        return train(self.folder, str(self.disk / "run"), str(self.disk / "backup"), steps, 1)

    def prepare(self, scene: str) -> list[Path]:
        """Lays out the disk. Returns the user's files on it."""
        start, found, _ = SCENES[scene]
        shutil.rmtree(self.disk, ignore_errors=True)
        planted = [self.disk / name / x for name in ("run", "backup") for x in PLANTED]
        for name in found:
            shutil.copytree(self.folder / str(start) / name, self.disk / name)
            planted += [self.disk / name / x for x in PLANTED_IN_A_RUN]
        for file in planted:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("mine")
        return planted

    @contextlib.contextmanager
    def armed(self, point: str, code: int):
        self.shim.faults_arm(f"{self.disk}/".encode(), point.encode(), code)
        try:
            yield
        finally:
            self.hit, self.seen = self.shim.faults_hits(), self.shim.faults_seen().decode()
            self.shim.faults_arm(b"", b"", 0)

    def points(self, scene: str, rng: random.Random) -> list[str]:
        """Orbax treats all items alike, so a point in an item is tried in one of them."""
        start, _, new = SCENES[scene]
        self.prepare(scene)
        with self.armed("", 0):
            self.train(start + INTERVAL)
        alike = collections.defaultdict(list)
        for point in sorted(set(self.seen.splitlines())):
            if re.search(new, point):
                alike[re.sub("weights|optimizer", "ITEM", point)].append(point)
        return [rng.choice(points) for points in alike.values()]

    def trial(self, scene: str, point: str, fault: str) -> str:
        """Returns how the disturbed run ended. Raises if anything is amiss."""
        from gpt2_jax import UserError

        start = SCENES[scene][0]
        planted, steps, ended = self.prepare(scene), start + INTERVAL, "finished"
        allowed = Exception if fault == "kill" else UserError
        with self.armed(point, FAULTS[fault]):
            try:
                self.train(steps)
            except allowed:
                ended = "killed" if fault == "kill" else "stopped with a message"
                time.sleep(0.1)  # writes still in flight would have ended with a real process
        if ended == "finished":
            assert outcome(self.disk / "run") == self.expected[steps], "it claimed success"
        if (state := (scene, listing(self.disk))) not in self.recovered:
            assert self.train(steps) <= INTERVAL, "more than one interval was lost"
            for name in ("run", "backup"):
                assert outcome(self.disk / name) == self.expected[steps], f"the {name} differs"
            assert not list(self.disk.glob("*/damaged")), "something was taken for damaged"
            assert not list(self.disk.glob("*/forks")), "it was taken for a fork"
            assert all(file.read_text() == "mine" for file in planted), "a user's file changed"
            self.recovered.add(state)
        assert all(file.read_text() == "mine" for file in planted), "a user's file changed"
        return ended if self.hit else "not reached"


def listing(disk: Path) -> tuple:
    """Two faults that leave the same names, each as empty or not, need one recovery."""
    names = [
        (re.sub("[0-9a-f]{8,}", "*", str(path)), path.is_file() and path.stat().st_size > 0)
        for path in disk.rglob("*")
    ]
    lines = [file.read_bytes().count(b"\n") for file in sorted(disk.glob("*/metrics.jsonl"))]
    return *sorted(names), *lines


def outcome(path: Path | str) -> tuple:
    """The losses, and the checksum of every tensor in the last checkpoint, which is verified."""
    from gpt2_jax.checkpoint import checkpoint
    from gpt2_jax.checkpoint.run_folder import RunFolder

    run = RunFolder(path)
    rows = [json.loads(line) for line in run.metrics.read_text().splitlines()]
    checkpoint.verify(last := run.checkpoint(run.steps()[0]))
    return [(row["step"], row.get("loss")) for row in rows], checkpoint.manifest(last)["tensors"]


def run_trials(args: argparse.Namespace, folder: Path) -> int:
    make_trials_cheap()
    bench, rng = Bench(folder, ctypes.CDLL(os.environ["LD_PRELOAD"])), random.Random(args.seed)
    points = [(scene, point) for scene in SCENES for point in bench.points(scene, rng)]
    trials = [
        (scene, point, fault)
        for scene, point in points
        for fault in FAULTS
        if point.split()[0] in CALLS[fault].split()
    ]
    print(f"{len(points)} points, {len(trials)} faults", flush=True)
    rng.shuffle(trials)
    trials = [trial for trial in trials if re.search(args.only, ", ".join(trial))]
    turns = collections.defaultdict(itertools.count)
    trials.sort(key=lambda trial: next(turns[trial[-1]]))  # so that a sample has every fault
    endings: collections.Counter[str] = collections.Counter()
    for trial in trials[args.skip :][: args.sample]:
        try:
            ending = bench.trial(*trial)
        except Exception:
            ending = "FAILED"
            print(f"FAILED: {', '.join(trial)}\n{traceback.format_exc(limit=-6)}", flush=True)
        endings[ending] += 1
        if endings.total() % 50 == 0:
            print(f"{endings.total()} so far: {dict(endings)}", flush=True)
    print(f"{endings.total()} tried: {dict(endings)}")
    return 1 if endings["FAILED"] else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="all, if not given")
    parser.add_argument("--skip", type=int, default=0, help="leaves out the first so many")
    parser.add_argument("--only", default="", help="a pattern for 'SCENE, CALL PATH, FAULT'")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if os.environ.get("LD_PRELOAD", "").endswith("/faults.so"):
            return run_trials(args, Path(folder).resolve())
        shim, source = f"{folder}/faults.so", Path(__file__).with_name("faults.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", shim, source, "-ldl"], check=True)
        env = os.environ | {"LD_PRELOAD": shim, "JAX_PLATFORMS": "cpu"}
        return subprocess.run([sys.executable, *sys.orig_argv[1:]], env=env).returncode


if __name__ == "__main__":
    sys.exit(main())
