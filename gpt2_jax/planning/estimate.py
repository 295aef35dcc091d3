"""Memory on one device by arithmetic. It guides the plan's search, and stands in for a compiler.

The factors are set so that the GPU compiler's figure is never above: see tools/check_estimate.py.
"""

import math
from typing import NamedTuple

import jax

from gpt2_jax.generation import batching
from gpt2_jax.model import loss
from gpt2_jax.model.blockwise import QUERY_BLOCK
from gpt2_jax.model.config import is_adapter, is_stacked
from gpt2_jax.sharding import AXES, row_shards
from gpt2_jax.step.state import StepConfig, abstract_state

_MARGIN = 1.05  # for the gaps that a compiler leaves between buffers
_WORKSPACE = {"cpu": 0, "gpu": 64 * 2**20, "tpu": 64 * 2**20}  # of the libraries' kernels


def device_bytes(abstract: object) -> int:
    leaves = jax.tree.leaves(abstract)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


class _Pass(NamedTuple):
    """Bytes, for one pass."""

    stream: float  # a block's input
    products: float  # what else a block keeps with `remat=matmuls`
    everything: float  # and with `none`
    working: float  # what a block holds while its gradient is taken
    logits: float


def _pass(recipe: StepConfig) -> _Pass:
    setup, shape, length = recipe.setup, recipe.setup.shape, recipe.seq_len
    rows, size = recipe.pass_rows // row_shards(setup.mesh), setup.dtype.itemsize
    tensor, tokens = setup.mesh.shape["tensor"], rows * length
    stream, hidden = tokens * shape.n_embd * size, tokens * shape.inner * size / tensor
    pairs = tokens * shape.n_head * min(length, (length + QUERY_BLOCK) / 2) / tensor  # scored
    products = stream * (1 + 4 / tensor) + hidden + 8 * tokens * shape.n_head
    products += tokens * shape.lora_rank * len(shape.lora_targets) * size
    mask = 0
    if setup.kernel != "xla":  # cuDNN takes packed rows' mask as a bias
        pairs, mask = 0, tokens * length * size * (recipe.packed > 0 and setup.kernel == "cudnn")
    everything = products + 6 * stream + hidden + pairs * size + mask
    if setup.dropout:
        everything += 2 * stream / size
    working = everything + 2 * hidden + 4 * stream + pairs * (4 + size)
    logits = loss.chunk_tokens(setup, rows * length) * loss.table_rows(setup) * (4 + size) / tensor
    return _Pass(stream, products, everything, working, logits)


def _numbers(recipe: StepConfig) -> tuple[float, float]:
    """Of one block's weights and of the output table, as a device gathers them."""
    shape, tensor = recipe.setup.shape, recipe.setup.mesh.shape["tensor"]
    block = shape.n_embd * (4 * shape.n_embd + 2 * shape.inner)
    return block / tensor, loss.table_rows(recipe.setup) * shape.n_embd / tensor


def _adapters(recipe: StepConfig) -> int:
    """The numbers in those of one block."""
    return sum(math.prod(x.dims[1:]) for name, x in recipe.tensors.items() if is_adapter(name))


def _narrowed_weights(recipe: StepConfig) -> float:
    """A TPU's compiler casts all weights once, outside the loop over the blocks."""
    setup = recipe.setup
    if recipe.weights == setup.compute or setup.platform != "tpu":
        return 0
    return (
        setup.shape.n_layer * _numbers(recipe)[0] * setup.dtype.itemsize / setup.mesh.shape["fsdp"]
    )


def _gradients(recipe: StepConfig) -> float:
    """The sums that last through an update."""
    mesh, total = recipe.setup.mesh, 0.0
    for name, tensor in recipe.trained.items():
        count = math.prod(tensor.trained_dims) / (mesh.shape["fsdp"] * mesh.shape["tensor"])
        if not is_stacked(name):
            total += 4 * count
        elif recipe.step_kind == "standard":
            total += count * (4 if recipe.passes > 1 else tensor.dtype.itemsize)
    return total


def step(recipe: StepConfig) -> int:
    """What an update needs beside the state."""
    setup, one, (block, table) = recipe.setup, _pass(recipe), _numbers(recipe)
    trained, size = setup.shape.n_layer - recipe.frozen_layers, setup.dtype.itemsize
    layers = setup.shape.n_layer if "wte" in recipe.trained else trained
    if recipe.step_kind == "layerwise":
        k = recipe.keep_every
        kept = (-(-layers // k) + (k if k > 1 else 0) + 3) * recipe.passes * one.stream
    else:
        each = {"full": 0, "matmuls": one.products, "none": one.everything}[setup.remat]
        kept = (layers + 3) * one.stream + trained * each + _narrowed_weights(recipe)
    # On a mesh each device gathers the table, sums its own gradient, and lays that out anew.
    own_sum = 12 * table * (setup.mesh.size > 1)
    gradient = 8 * (_adapters(recipe) or block)  # a frozen matrix gets none
    working = max(one.working + gradient + size * block, one.logits + size * table + own_sum)
    return _with_margin(recipe, _gradients(recipe) + kept + working)


def traffic(recipe: StepConfig) -> float:
    """Returns the bytes that a device sends in one pass, for the weights and their gradients.

    Sharded weights are gathered in the compute type for the forward and again for the backward
    pass. Gradients are float32; they are scattered over `fsdp`, and summed over `data`.
    """
    setup, (block, table) = recipe.setup, _numbers(recipe)
    data, fsdp, tensor = (setup.mesh.shape[axis] for axis in AXES)
    weights = setup.dtype.itemsize * (setup.shape.n_layer * block + table)
    gradients = 4 * sum(math.prod(x.trained_dims) for x in recipe.trained.values()) / tensor
    return (1 - 1 / fsdp) * (2 * weights + gradients) + 2 * (1 - 1 / data) * gradients / fsdp


def validation(recipe: StepConfig) -> int:
    one, (block, table), size = _pass(recipe), _numbers(recipe), recipe.setup.dtype.itemsize
    most = max(one.working / 2 + size * block, one.logits + size * table + 2 * one.stream)
    return _with_margin(recipe, most + _narrowed_weights(recipe))


def sampling(recipe: StepConfig, length: int, room: int, free: int) -> int:
    """Returns what a sample needs, with the whole copy of sharded weights if `free` holds one."""
    copy = batching.gathered_bytes(recipe.setup, abstract_state(recipe).weights, length, room, free)
    narrowed = recipe.setup.dtype.itemsize * sum(_numbers(recipe)) + _narrowed_weights(recipe)
    return copy + _with_margin(recipe, batching.row_bytes(recipe.setup, length, room) + narrowed)


def _with_margin(recipe: StepConfig, size: float) -> int:
    return int(_MARGIN * size) + _WORKSPACE[recipe.setup.platform]
