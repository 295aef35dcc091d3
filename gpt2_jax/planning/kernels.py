"""Chooses a run's attention kernel."""

from gpt2_jax.config.keys import Config
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.planning.targets import Target
from gpt2_jax.step.state import StepConfig
from gpt2_jax.tasks.objective import BRANCH, Objective


def attention(
    config: Config, shape: ModelConfig, target: Target, objective: Objective, packed: bool = False
) -> tuple[str, str]:
    """Returns the kernel for rows of `data.seq_len`, and the reason.

    All hosts must call this together.
    """
    if config.model.attention == "xla":
        return "xla", "model.attention asks for it"
    if BRANCH in objective.labels:
        return "xla", "the fused kernels cannot share a context among candidates"
    compute = target.hardware.compute_type(config.precision.compute)
    return target.hardware.kernel(shape, config.data.seq_len, compute, config.model.dropout, packed)


def reason(config: Config, step_config: StepConfig, target: Target) -> str:
    """Returns why a step has its kernel. That has been tried already, so one host may ask alone."""
    setup = step_config.setup
    if setup.kernel != "xla":
        return target.hardware.offered_kernel(setup.shape, step_config.seq_len, setup.compute, 0)[1]
    rows = config.changed({"data.seq_len": step_config.seq_len})
    return attention(rows, setup.shape, target, step_config.objective)[1]
