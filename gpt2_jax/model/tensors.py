"""Lists a model's tensors in one table, for the state, the sharding, the plan and first values."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gpt2_jax import sharding
from gpt2_jax.model.config import (
    EMBEDDINGS,
    ModelConfig,
    is_adapter,
    is_matrix,
    is_stacked,
    stacked_shapes,
)

Weights = dict[str, jax.Array]  # under the names of `shape.stacked_shapes`


@dataclasses.dataclass(frozen=True)
class Normal:
    """Draws a tensor's first values. Called, it is a Flax initializer."""

    mean: float = 0.0
    spread: float = 0.0

    def __call__(self, key: jax.Array, dims: Sequence[int]) -> jax.Array:
        return self.mean + self.spread * jax.random.normal(key, dims)

    def on_host(self, name: str, dims: tuple[int, ...], seed: int) -> np.ndarray:
        """Returns the first values, which are the same on any mesh and in any JAX version."""
        if not self.spread:
            return np.full(dims, self.mean, np.float32)
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
        values = generator.standard_normal(dims, np.float32)
        values *= self.spread
        return values


def initializer(name: str, dims: Sequence[int], shape: ModelConfig) -> Normal:
    """Returns GPT-2's own initialisation of a tensor.

    An adapter starts as peft's does, changing nothing.
    """
    if name.endswith("/lora_a"):
        return Normal(spread=(3 * dims[-2]) ** -0.5)
    if name not in EMBEDDINGS and not name.endswith("/w"):
        return Normal(mean=name.endswith("/g"))
    if "c_proj" in name:  # keeps the residual stream's size independent of the depth
        return Normal(spread=0.02 / (2 * shape.n_layer) ** 0.5)
    return Normal(spread=0.01 if name == "wpe" else 0.02)


@dataclasses.dataclass(frozen=True)
class Selection:
    """Says what a run trains."""

    frozen_layers: int = 0
    embeddings: bool = True
    added: range = range(0)  # the ids of new tokens, which are trained in any case

    def rows(self, name: str, count: int, adapters: bool) -> range:
        """Returns the trained rows, of the `count` along a tensor's first axis.

        With `adapters`, the base is frozen.
        """
        if name in EMBEDDINGS:
            if self.embeddings and not adapters:
                return range(count)
            return range(0) if name == "wpe" else self.added
        if adapters and (is_stacked(name) or name.startswith("ln_f/")) and not is_adapter(name):
            return range(0)
        return range(self.frozen_layers if is_stacked(name) else 0, count)


class Tensor(NamedTuple):
    dims: tuple[int, ...]
    dtype: np.dtype
    spec: PartitionSpec
    init: Normal
    trained: range  # on the first axis: all, none, the top layers, or the added tokens

    @property
    def trained_dims(self) -> tuple[int, ...]:
        return (len(self.trained), *self.dims[1:])

    def abstract(self, mesh: Mesh) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.dims, self.dtype, sharding=NamedSharding(mesh, self.spec))


def table(
    shape: ModelConfig, mesh: Mesh, dtype: str, selection: Selection | None = None
) -> dict[str, Tensor]:
    """Returns the model's tensors by name. `dtype` is that of the matrices."""
    return {
        name: Tensor(
            dims,
            jnp.dtype(dtype if is_matrix(name) else "float32"),
            sharding.for_tensor(mesh, name, dims).spec,
            initializer(name, dims, shape),
            (selection or Selection()).rows(name, dims[0], bool(shape.lora_rank)),
        )
        for name, dims in stacked_shapes(shape).items()
    }
