"""Chooses a run's attention kernel."""

from ml_collections import ConfigDict

from gpt2_jax.model.shape import Shape
from gpt2_jax.planning.targets import Target


def attention(config: ConfigDict, shape: Shape, target: Target) -> tuple[str, str]:
    if config.model.attention == "xla":
        return "xla", "model.attention asks for it"
    compute = target.hardware.compute_type(config.precision.compute)
    return target.hardware.kernel(shape, config.data.seq_len, compute, config.model.dropout)
