"""What a run says before its first update, and after its last."""

from gpt2_jax import runtime
from gpt2_jax.config.keys import AUTOMATIC, Config
from gpt2_jax.errors import notice
from gpt2_jax.planning import auto, fit
from gpt2_jax.training.job import Job
from gpt2_jax.weights.task import Task

PATIENCE = "train.patience"


def announce(job: Job, asked: Config, done: int) -> None:
    """The plan, the data and the choices, with what looks wrong. `done` updates are saved."""
    config, train, split = job.config, job.config.train, job.dataset.train
    epochs = train.steps * train.batch_size / split.sequences
    notice(fit.summary(fit.report(config, job.plan)))
    examples = f" in {split.sequences:,} examples" * split.examples
    notice(
        f"Data:       {split.tokens:,} tokens{examples}; {train.steps:,} updates are "
        f"{epochs:.3g} passes over them"
    )
    if task := job.dataset.task:
        notice(f"Task:       {_task(task)}; the best checkpoint is by {job.metric}")
    if choices := _choices(asked, config):
        notice(choices)
    seconds = auto.run_seconds(train.steps - done, job.update_seconds)
    notice(f"Time:       roughly {_duration(seconds)}, guessed from the kind of device")
    if epochs < 0.99 and asked.train.epochs is None and not (asked.train.steps or done):
        notice("All of the data would take long here. For that, set --epochs=1.")
    for warning in _warnings(job):
        notice(warning)


def _task(task: Task) -> str:
    labels = ", ".join(str(label)[:30] for label in task.labels[:8]) + ", ..." * (
        len(task.labels) > 8
    )
    return task.kind + f" {task.template}" * bool(task.template) + f" as {labels}" * bool(labels)


def _choices(asked: Config, config: Config) -> str:
    keys = [key for key in (*AUTOMATIC, "optimizer.learning_rate") if asked[key] is None]
    if asked.train.epochs is None:  # the length is chosen, unless it is given in updates
        keys = [key for key in keys if key != "train.epochs"]
        keys += [] if asked.train.steps else ["train.steps"]
    keys = [key for key in keys if not key.startswith("mesh.")]  # the summary has it
    lines = [keys[i : i + 3] for i in range(0, len(keys), 3)]
    listed = ("  ".join(f"{key}={config[key]}" for key in line) for line in lines)
    return "Chosen:     " * bool(keys) + "\n            ".join(listed)


def _duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} minute{'s' * (minutes > 1)}" if minutes < 90 else f"{minutes / 60:.1f} hours"


def _warnings(job: Job) -> list[str]:
    train, warmup, split = job.config.train, job.config.optimizer.warmup_steps, job.dataset.train
    found = []
    if split.sequences < train.batch_size or (split.tokens <= split.seq_len and not split.examples):
        found.append("The corpus is shorter than one batch, so it repeats within each batch.")
    if warmup > train.steps:
        found.append(
            f"Warning: the warm-up of {warmup:,} updates is longer than the run's {train.steps:,}, "
            "so the rate never reaches its peak. Lower optimizer.warmup_steps, or leave it unset."
        )
    if extra := runtime.unused_accelerator():
        found.append(
            "Warning: this machine has an accelerator, but JAX is using the CPU. Install the "
            f"`{extra}` extra, and leave JAX_PLATFORMS unset."
        )
    return found


def conclude(job: Job, step: int, skipped: int, cause: str) -> None:
    """Why the run ended, and which checkpoint to use. `cause` is what stopped it, if known."""
    train, path = job.config.train, job.run.path
    if skipped:
        notice(f"Skipped {skipped} update(s) that were NaN or infinite.")
    if step == train.steps:
        notice(f"Finished {step} updates. The model is in {path}.")
    elif cause == PATIENCE:
        notice(
            f"Finished early, at step {step} in {path}: {train.patience} validation(s) brought no "
            f"new best. To go on, raise {PATIENCE}."
        )
    else:
        notice(
            f"Stopped{cause and ' by ' + cause} and saved at step {step} in {path}. Run the same "
            "command again to resume."
        )
        return
    best = job.run.best() if job.validates else None
    if best == 0:
        notice(
            "Warning: training only harmed: no saved step does better on the held-out data than "
            f"the start, so {path} is the model as it was. Lower "
            "optimizer.learning_rate, or give more data."
        )
    elif best is None or best == step:
        notice(f"To use it:\n  {job.usage(str(path))}")
    else:
        notice(
            f"Step {best} did best on the held-out data, so that is the model in {path}; "
            f"{path / 'last'} is step {step}. To use it:\n  {job.usage(str(path))}"
        )
