"""Memory on one device by arithmetic. It guides the plan's search, and stands in for a compiler."""

import math
from typing import Any

import jax

from gpt2_jax.inference import generation
from gpt2_jax.model import loss
from gpt2_jax.model.blockwise import QUERY_BLOCK
from gpt2_jax.model.shape import weight_count
from gpt2_jax.step.state import Recipe


def device_bytes(abstract: Any) -> int:
    leaves = jax.tree.leaves(abstract)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _pass(recipe: Recipe) -> tuple[float, float, float]:
    """Bytes of a block's input, of what its backward pass holds, and of the loss, in one pass."""
    setup, rows, length = recipe.setup, recipe.micro_batch_size, recipe.seq_len
    size, tensor = setup.dtype.itemsize, setup.mesh.shape["tensor"]
    stream = rows * length * setup.shape.n_embd
    pairs = rows * setup.shape.n_head * length * min(length, (length + QUERY_BLOCK) / 2)
    scores = 0 if setup.kernel != "xla" else pairs * (4 + size)
    logits = rows * length / loss.chunk_count(rows, length) * setup.shape.n_vocab * (4 + size)
    return stream * size, (stream * (18 * size + 16) + scores) / tensor, logits / tensor


def _narrowed_weights(recipe: Recipe) -> float:
    """An accelerator's compiler may cast all weights once, outside a loop."""
    setup = recipe.setup
    casts = recipe.weights != setup.compute and setup.platform != "cpu"
    return casts * weight_count(setup.shape) * setup.dtype.itemsize / _shards(recipe)


def _shards(recipe: Recipe) -> int:
    return recipe.setup.mesh.shape["fsdp"] * recipe.setup.mesh.shape["tensor"]


def step(recipe: Recipe) -> int:
    """What an update needs beside the state."""
    shape, (stream, inner, logits) = recipe.setup.shape, _pass(recipe)
    trained = shape.n_layer - recipe.frozen_layers
    layers = shape.n_layer if recipe.embeddings else trained
    block, table = 12 * shape.n_embd**2, shape.n_vocab * shape.n_embd
    working = max(2 * inner + 6 * block, logits + 2 * table)
    if recipe.step_kind == "layerwise":
        k = recipe.keep_every
        kept = (-(-layers // k) + (k if k > 1 else 0) + 2) * recipe.passes * stream
        return int(kept + working + 4 * table * recipe.embeddings / _shards(recipe))
    count = (trained * block + table * recipe.embeddings) / _shards(recipe)
    grads = count * ((4 if recipe.weights == "float32" else 2) + 4 * (recipe.passes > 1))
    saved = {"full": 0, "matmuls": 9 * stream, "none": inner}[recipe.setup.remat]
    return int(grads + layers * stream + trained * saved + working + _narrowed_weights(recipe))


def validation(recipe: Recipe) -> int:
    _, inner, logits = _pass(recipe)
    return int(max(inner, logits) + _narrowed_weights(recipe))


def sampling(recipe: Recipe, length: int, room: int) -> int:
    return int(generation.row_bytes(recipe.setup, length, room) + _narrowed_weights(recipe))
