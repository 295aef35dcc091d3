"""What a run would train on, use and take, said without starting it."""

import dataclasses
import os

from gpt2_jax import runtime
from gpt2_jax.checkpoint.cache import cache_folder
from gpt2_jax.checkpoint.records import Record
from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.config.keys import Config
from gpt2_jax.data import preview
from gpt2_jax.data.dataset import check_paths
from gpt2_jax.errors import notice
from gpt2_jax.planning import disk, targets
from gpt2_jax.planning.targets import Target
from gpt2_jax.training import folders, messages, restoring, settling, trainer

_MOST_CHARACTERS = 1500


def _found(
    asked: Config, workdir: str | os.PathLike[str], allow_changes: bool, restart: bool
) -> tuple[RunFolder, RunFolder | None, Record | None, Target, settling.Settled]:
    """The run's folders, and what it has recorded and would settle on."""
    run, mirror = folders.named(asked, workdir)
    check_paths(asked.data)
    runtime.start(cache_folder("programs"))
    begun = [folder for folder in (run, mirror) if folder and any(folder.steps()) and not restart]
    home, record = (begun[0], begun[0].record()) if begun else (run, None)
    done = restoring.newest_step(run, mirror) if record else 0
    target = dataclasses.replace(targets.present(), disk=disk.found(run, mirror, done, restart))
    return run, mirror, record, target, settling.settle(asked, target, home, record, allow_changes)


def describe_dataset(config: Config, workdir: str | os.PathLike[str], step: int | None) -> str:
    """What `--check_dataset` prints. Loads no weights and changes no run."""
    run, mirror, _, _, settled = _found(config, workdir, allow_changes=True, restart=False)
    step, train = step or restoring.newest_step(run, mirror) + 1, settled.config.train
    return preview.describe(
        settled.dataset, settled.source.tokenizer(), step, train.batch_size, train.seed, train.steps
    )


def show(
    asked: Config, workdir: str | os.PathLike[str], allow_changes: bool, restart: bool
) -> None:
    """Prints a decoded example, the plan and the time, or raises what `trainer.train` would.

    It loads no weights and changes no run. The arguments are those of `trainer.train`.
    """
    run, mirror, record, target, settled = _found(asked, workdir, allow_changes, restart)
    notice(_example(settled))
    done = target.disk.done
    if done >= settled.config.train.steps:
        notice(f"The run has made its {done:,} updates. To go on, raise the epochs or the steps.")
        return
    plan = settling.planned(asked, settled, target, record)
    messages.announce(trainer.planned_job(settled, plan, run, mirror), asked, done)


def _example(settled: settling.Settled) -> str:
    split, seed = settled.dataset.train, settled.config.train.seed
    text = split.shown(split.drawn(1, 1, seed)[0], settled.source.tokenizer())
    if len(text) > _MOST_CHARACTERS:  # an answer or a label stands at the end
        text = f"{text[: _MOST_CHARACTERS // 2]} ... {text[-_MOST_CHARACTERS // 2 :]}"
    masked = ", with what is given and not learned inside [[ ]]" * ("[[" in text)
    return f"An example as the model reads it{masked}:\n\n{text}\n"
