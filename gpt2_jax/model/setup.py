"""How a model is computed: precision, attention kernel, recomputation and mesh."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from gpt2_jax.model.shape import Shape


@dataclasses.dataclass(frozen=True)
class Setup:
    shape: Shape
    mesh: Mesh
    compute: str = "float32"
    # Not read from the mesh, so that tests can run an accelerator's path on the CPU.
    platform: str = "cpu"
    kernel: str = "xla"
    remat: str = "full"
    dropout: float = 0.0
    # The length that attention's dropout masks are laid out for, where a row's differs from it.
    dropout_length: int = 0

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.compute)
