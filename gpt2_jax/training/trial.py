"""Small real runs from random weights, on a text that is made up on the spot."""

import contextlib
import functools
import io
import itertools
import math
import random
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from gpt2_jax import config as config_lib
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.config.keys import Config
from gpt2_jax.planning import starting_point
from gpt2_jax.training import benchmark, trainer

STEPS = 8
COMMON_WORD = "quick"  # four in ten of the text's words
_WHOLE_JOB: dict[str, object] = {"train.eval_every": STEPS, "train.sample_every": STEPS}


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


class Outcome(NamedTuple):
    rows: list[dict[str, Any]]  # of `metrics.jsonl`
    run: RunFolder

    @property
    def losses(self) -> list[float]:
        return [math.nan if row["loss"] is None else row["loss"] for row in self.rows]


class Trial:
    """Keeps its runs in `folder`. Unless it is `small`, a run is large enough to weigh."""

    def __init__(self, folder: Path, small: bool) -> None:
        self._folder, self._numbers = folder, itertools.count()
        self._width, self._length = (64, 128) if small else (512, 1024)

    @functools.cached_property
    def usual(self) -> Outcome:
        """The whole job, sharded over all devices: updates, validation, samples and saves."""
        return self._train(self._config(_WHOLE_JOB), "usual")

    def last_sample(self) -> str:
        """Returns what the usual run wrote at its end, without the prompt."""
        run = self.usual.run
        return (run.samples / max(run.sample_names())).read_text("utf-8").removeprefix(COMMON_WORD)

    def losses(self, changes: dict[str, object]) -> list[float]:
        """Returns the losses of the same training under other settings."""
        return self._train(self._config(changes), f"run{next(self._numbers)}").losses

    def resumed_losses(self) -> list[float]:
        """Of a run that ends halfway, and is then taken up from its checkpoint."""
        first = self._train(self._config({"train.steps": STEPS // 2}), "resumed")
        return first.losses + self._train(self._config({}), "resumed").losses

    def planned_peak(self) -> int:
        """Bytes of the usual run: on one accelerator, or on all of a CPU's devices."""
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
