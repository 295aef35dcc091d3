"""Runs the checks of `doctor`, among them small real runs on a made-up text, and reports them."""

import contextlib
import functools
import importlib.metadata
import io
import itertools
import math
import platform
import random
import string
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gpt2_jax
from gpt2_jax import config as config_lib
from gpt2_jax import hosts, runtime
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.config.keys import Config
from gpt2_jax.errors import notice
from gpt2_jax.model import kernel_check
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.model.hardware import Hardware
from gpt2_jax.planning import starting_point
from gpt2_jax.runtime import GIB
from gpt2_jax.training import benchmark, trainer
from gpt2_jax.training.history import MetricsRow

Status = Literal["ok", "warning", "broken", "skipped"]
CheckupReport = dict[str, Any]

PACKAGES: tuple[str, ...] = ("jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "jax-cuda13-plugin")
PACKAGES += ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "flax", "optax", "orbax-checkpoint", "numpy")
# Of an operation's result as a whole. Each is a few times the rounding of the type.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 3e-3}
LOSS_TOLERANCE = 0.05
STEPS = 8
COMMON_WORD = "quick"  # four in ten of the text's words
_WHOLE_JOB: dict[str, object] = {"train.eval_every": STEPS, "train.sample_every": STEPS}


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


class Outcome(NamedTuple):
    """An outcome is what a trial run leaves: its metrics and its folder."""

    rows: list[MetricsRow]  # of `metrics.jsonl`
    run: RunFolder

    @property
    def losses(self) -> list[float]:
        """Returns each update's loss, with NaN for one that was skipped."""
        return [math.nan if row["loss"] is None else row["loss"] for row in self.rows]


class Trial:
    """Trains small models from random weights in `folder`.

    Unless it is `small`, a run is large enough for its memory to be measured.
    """

    def __init__(self, folder: Path, small: bool) -> None:
        self._folder, self._numbers = folder, itertools.count()
        self._width, self._length = (64, 128) if small else (512, 1024)

    @functools.cached_property
    def usual(self) -> Outcome:
        """Returns a run on all devices, with updates, validation, samples and saves."""
        return self._train(self._config(_WHOLE_JOB), "usual")

    def last_sample(self) -> str:
        """Returns what the usual run wrote at its end, without the prompt."""
        run = self.usual.run
        return (run.samples / max(run.sample_names())).read_text("utf-8").removeprefix(COMMON_WORD)

    def losses(self, changes: dict[str, object]) -> list[float]:
        """Returns the losses of the same training under other settings."""
        return self._train(self._config(changes), f"run{next(self._numbers)}").losses

    def resumed_losses(self) -> list[float]:
        """Returns the losses of a run that ends halfway and is then resumed."""
        first = self._train(self._config({"train.steps": STEPS // 2}), "resumed")
        return first.losses + self._train(self._config({}), "resumed").losses

    def planned_peak(self) -> int:
        """Returns the usual run's planned bytes, on one accelerator or on the whole host."""
        with _silence():
            plan = benchmark.planned(self._config(_WHOLE_JOB)).plan
        return plan.host if plan.target.hardware.platform == "cpu" else plan.peak

    def _train(self, config: Config, name: str) -> Outcome:
        outcome = Outcome([], RunFolder(self._folder / name))
        with _silence():
            trainer.train(config, self._folder / name, on_update=outcome.rows.append)
        return outcome

    @functools.cached_property
    def _corpus(self) -> Path:
        """Some words are far more common than others, which a model learns in a few updates."""
        rng, file = random.Random(0), self._folder / "corpus.txt"
        words = ["".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(300)]
        words[0] = COMMON_WORD
        weights = [1 / rank**1.5 for rank in range(1, len(words) + 1)]
        lines = (" ".join(rng.choices(words, weights, k=20)) for _ in range(1000))
        file.write_text("\n".join(lines), encoding="utf-8")
        return file

    def _config(self, changes: dict[str, object]) -> Config:
        settings: dict[str, object] = {
            "model.n_layer": 2,
            "model.n_embd": self._width,
            "model.n_head": self._width // 64,
            "model.n_ctx": self._length,
            "model.tokenizer": starting_point.LEARNED,
            "model.vocab_size": 512,
            "data.train": str(self._corpus),
            "data.cache_dir": str(self._folder / "tokens"),
            "data.validation_fraction": 0.1,
            "data.examples": False,
            "data.seq_len": self._length,
            "train.steps": STEPS,
            "train.batch_size": 8 * jax.device_count(),
            "train.eval_every": 0,
            "train.sample_every": 0,
            "train.sample_prompt": COMMON_WORD,  # the text never holds the start token
            "train.sample_tokens": 100,
            "train.eval_sequences": 8,
            "optimizer.name": "adamw",
            "optimizer.learning_rate": 0.2 / self._width,
            "optimizer.schedule": "constant",
            "optimizer.warmup_steps": 0,
            "optimizer.decay_steps": STEPS,
            "memory.step": "standard",
            "precision.weights": "float32",
            "mesh.data": 1,
            "mesh.fsdp": -1,
        }
        return config_lib.checked(Config().changed(settings | changes))


class Finding(NamedTuple):
    """A finding is the result of one check."""

    status: Status
    detail: str
    figures: dict[str, float] = {}


Check = tuple[str, Callable[[], Finding], bool]  # the last says whether a run needs it


def examine() -> CheckupReport:
    """Runs every check.

    Returns:
        `ok`, `versions`, and `checks`, each with a `name`, `status`, `detail` and `figures`.
    """
    findings = {"devices": _guarded(_devices, needed=True)}
    if findings["devices"].status != "broken":
        with tempfile.TemporaryDirectory(prefix="gpt2_jax-doctor-") as folder:
            for name, check, needed in _checks(Path(folder)):
                notice(f"  {name}")
                findings[name] = _guarded(check, needed)
    return {
        "ok": all(finding.status != "broken" for finding in findings.values()),
        "versions": _versions(),
        "checks": [{"name": name, **finding._asdict()} for name, finding in findings.items()],
    }


def text(report: CheckupReport) -> str:
    """Returns the report as lines for people."""
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    lines = ["{status:8} {name:20} {detail}".format(**check) for check in report["checks"]]
    verdict = "This machine can train." if report["ok"] else "Something that a run needs is broken."
    return "\n".join([versions, *lines, verdict])


def _checks(folder: Path) -> Iterator[Check]:
    hardware = Hardware.of(jax.local_devices()[0])
    usual = hardware.fast_type
    types = [name for name in TOLERANCES if (name, usual) != ("bfloat16", "float16")]
    if jax.process_count() == 1:
        trial = Trial(folder, small=hardware.platform == "cpu")
        earlier_peak = runtime.peak_memory(jax.local_devices()[0])
        yield "training", functools.partial(_training, trial), True
        # Before the peak rises further.
        yield "memory", functools.partial(_memory, trial, earlier_peak), False
        yield "validation", functools.partial(_validation, trial), True
        yield "sampling", functools.partial(_sampling, trial), True
        yield "resuming", functools.partial(_resuming, trial, hardware), True
        others: dict[str, dict[str, object]] = {"layerwise step": {"memory.step": "layerwise"}}
        if jax.device_count() > 1:
            others["unsharded weights"] = {"mesh.data": -1, "mesh.fsdp": 1}
        if usual != "float32":
            others["training in float32"] = {"precision.compute": "float32"}
        for name, changes in others.items():
            yield name, functools.partial(_same_losses, trial, changes), True
    else:
        yield "training", lambda: Finding("skipped", "several hosts need a shared folder"), False
    for name in types:
        needed = name in (usual, "float32")
        yield f"{name} products", functools.partial(_products, name), needed
        if name != "float32":
            yield f"{name} attention", functools.partial(_attention, "xla", name), needed
    yield "fused attention", functools.partial(fused_attention, hardware), False
    yield "speed", functools.partial(_speed, hardware), False


def _guarded(check: Callable[[], Finding], needed: bool) -> Finding:
    try:
        finding = check()
    except Exception as problem:  # whatever it is, the report is where it belongs
        finding = Finding("broken", kernel_check.described(problem))
    status = "warning" if finding.status == "broken" and not needed else finding.status
    return Finding(
        status, finding.detail, {k: x for k, x in finding.figures.items() if np.isfinite(x)}
    )


def _judged(good: bool, detail: str, **figures: float) -> Finding:
    return Finding("ok" if good else "broken", detail, figures)


def _versions() -> dict[str, str]:
    installed = {
        d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions() if d.name
    }
    return {
        "gpt2_jax": gpt2_jax.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
    } | {name: installed[name] for name in PACKAGES if name in installed}


def _devices() -> Finding:
    hosts.join()
    runtime.start()
    device = jax.local_devices()[0]
    free, host = runtime.free_memory(device) / GIB, runtime.host_memory() / GIB
    detail = (
        f"{jax.device_count()} x {device.device_kind} on {jax.process_count()} host(s), "
        f"{free:.1f} GiB free on each and {host:.1f} on the host; "
        f"runtime: {' '.join(device.client.platform_version.split())}"
    )
    figures = {"count": jax.device_count(), "free_gib": free, "host_gib": host}
    if extra := runtime.unused_accelerator():
        detail += f". An accelerator is unused: install the `{extra}` extra, unset JAX_PLATFORMS"
    return Finding("warning" if extra else "ok", detail, figures)


def _training(trial: Trial) -> Finding:
    first, *_, last = trial.usual.losses
    where = f"on {jax.device_count()} device(s)"
    detail = f"the loss goes from {first:.3f} to {last:.3f} in {STEPS} updates {where}"
    return _judged(last < first - 0.5, detail, first_loss=first, last_loss=last)


def _validation(trial: Trial) -> Finding:
    rows = trial.usual.rows
    first, last = rows[0].get("start_val_loss", np.nan), rows[-1].get("val_loss", np.nan)
    detail = f"the held-out loss goes from {first:.3f} to {last:.3f}"
    # All the text is drawn alike, so the held-out loss is close to the training loss.
    good = last < first - 0.5 and abs(last - trial.usual.losses[-1]) < 1
    return _judged(good, detail, first_loss=first, last_loss=last)


def _sampling(trial: Trial) -> Finding:
    """By chance alone, a sample would hold the word 0.2 times."""
    count = trial.last_sample().count(COMMON_WORD)
    detail = f"a sample holds the text's most common word {count} times"
    return _judged(count >= 3, detail, count=count)


def _memory(trial: Trial, earlier_peak: int | None) -> Finding:
    measured = runtime.peak_memory(jax.local_devices()[0])
    if measured is None:
        return Finding("skipped", "the runtime keeps no count")
    if measured == earlier_peak:
        return Finding("skipped", "earlier work in this process took more")
    planned, used = trial.planned_peak() / GIB, measured / GIB
    detail = f"planned {planned:.2f} GiB, measured {used:.2f}"
    return _judged(used <= 1.1 * planned, detail, planned_gib=planned, measured_gib=used)


def _resuming(trial: Trial, hardware: Hardware) -> Finding:
    gap = _largest_gap(trial.resumed_losses(), trial.usual.losses)
    allowed = LOSS_TOLERANCE if hardware.platform == "gpu" else 0  # its sums take no fixed order
    detail = f"the losses differ by {gap:.2g}" if gap else "the same losses, bit for bit"
    return _judged(gap <= allowed, f"after a save and a restart, {detail}", difference=gap)


def _same_losses(trial: Trial, changes: dict[str, object]) -> Finding:
    gap = _largest_gap(trial.losses(changes), trial.usual.losses)
    detail = f"the losses differ by {gap:.2g} from the first run's"
    return _judged(gap <= LOSS_TOLERANCE, detail, difference=gap)


def _largest_gap(one: list[float], other: list[float]) -> float:
    return float(np.abs(np.subtract(one, other)).max())


@jax.jit
def _multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    exact = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.matmul(a, b, precision=exact)


def _products(dtype: str) -> Finding:
    """Compares a matrix product on each device with the host's."""
    a, b = np.random.default_rng(0).normal(size=(2, 512, 512))
    expected, errors = a @ b, []
    for device in jax.local_devices():
        got = _multiply(*(jax.device_put(x.astype(jnp.dtype(dtype)), device) for x in (a, b)))
        errors.append(np.linalg.norm(np.asarray(got, np.float64) - expected))
    error = float(np.max(errors) / np.linalg.norm(expected))
    detail = f"off by {error:.1e} from NumPy's float64"
    return _judged(error <= TOLERANCES[dtype], detail, error=error)


def _attention(kernel: str, compute: str) -> Finding:
    error = kernel_check.error(kernel_check.Case(kernel, compute, length=1024))
    detail = f"{kernel}, forward and backward, is off by {error:.1e} from float32"
    return _judged(error <= kernel_check.TOLERANCE, detail, error=error)


def fused_attention(hardware: Hardware) -> Finding:
    """Compares the kernel that runs would use on this device with XLA's attention."""
    kernel, reason = hardware.offered_kernel(ModelConfig(12, 12, 768), 1024, hardware.fast_type, 0)
    if kernel == "xla":
        return Finding("skipped", reason)
    finding = _guarded(functools.partial(_attention, kernel, hardware.fast_type), needed=False)
    note = "" if finding.status == "ok" else f"; runs use XLA's attention instead of {kernel}"
    return finding._replace(detail=finding.detail + note)


def _speed(hardware: Hardware) -> Finding:
    rate = benchmark.product_rate()
    share = f", {rate / hardware.peak_flops:.0%} of its peak" if hardware.peak_flops else ""
    detail = f"one device multiplies {hardware.fast_type} at {rate / 1e12:.3g} TFLOP/s{share}"
    return Finding("ok", detail, {"tflops": rate / 1e12})
