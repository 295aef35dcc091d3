"""Small real runs from random weights, on a text that is made up on the spot."""

import contextlib
import functools
import io
import itertools
import math
import random
import string
from pathlib import Path

import jax
from ml_collections import ConfigDict

from gpt2_jax import config as config_lib
from gpt2_jax.planning import plans, starting_point, targets
from gpt2_jax.run import trainer

STEPS = 8


class Trial:
    """Keeps its runs in `folder`. Unless it is `small`, a run is large enough to weigh."""

    def __init__(self, folder: Path, small: bool) -> None:
        self._folder, self._numbers = folder, itertools.count()
        self._width, self._length = (64, 128) if small else (512, 1024)

    @functools.cached_property
    def usual_losses(self) -> list[float]:
        return self.losses()

    def losses(self, step: str = "standard", compute: str = "auto") -> list[float]:
        config = self._config({"memory.step": step, "precision.compute": compute})
        return self._train(config, f"run{next(self._numbers)}")

    def resumed_losses(self) -> list[float]:
        """Of a run that ends halfway, and is then taken up from its checkpoint."""
        first = self._train(self._config({"train.steps": STEPS // 2}), "resumed")
        return first + self._train(self._config({}), "resumed")

    def planned_peak(self) -> int:
        """Bytes of the usual run: on one accelerator, or on all of a CPU's devices."""
        config, target = self._config({}), targets.present()
        with contextlib.redirect_stderr(io.StringIO()):
            plan = plans.make_plan(config, starting_point.expected_shape(config), target)
        return plan.host if target.hardware.platform == "cpu" else plan.peak

    def _train(self, config: ConfigDict, name: str) -> list[float]:
        losses: list[float] = []

        def note(row: dict[str, float | None]) -> None:
            losses.append(math.nan if row["loss"] is None else row["loss"])

        with contextlib.redirect_stderr(io.StringIO()):
            trainer.train(config, self._folder / name, on_update=note)
        return losses

    @functools.cached_property
    def _corpus(self) -> Path:
        """Some words are far more common than others, which a model learns in a few updates."""
        rng, file = random.Random(0), self._folder / "corpus.txt"
        words = ["".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(300)]
        weights = [1 / rank**1.5 for rank in range(1, len(words) + 1)]
        lines = (" ".join(rng.choices(words, weights, k=20)) for _ in range(1000))
        file.write_text("\n".join(lines), encoding="utf-8")
        return file

    def _config(self, changes: dict[str, object]) -> ConfigDict:
        settings = {
            "model.n_layer": 2,
            "model.n_embd": self._width,
            "model.n_head": self._width // 64,
            "model.n_ctx": self._length,
            "model.tokenizer": starting_point.LEARNED,
            "model.vocab_size": 512,
            "data.train": str(self._corpus),
            "data.cache_dir": str(self._folder / "tokens"),
            "data.seq_len": self._length,
            "train.steps": STEPS,
            "train.batch_size": 8 * jax.device_count(),
            "train.eval_every": 0,
            "train.sample_every": 0,
            "optimizer.name": "adamw",
            "optimizer.learning_rate": 0.2 / self._width,
            "optimizer.decay_steps": STEPS,
        }
        return config_lib.checked(
            config_lib.changed(config_lib.default_config(), settings | changes)
        )
