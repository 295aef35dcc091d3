"""Estimates a device's memory by arithmetic, to guide the search or stand in for a compiler.

The factors are set so that the GPU compiler's figure is never above: see tools/checks/estimate.py.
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
    """Returns the bytes that a tree of sharded arrays takes on one device."""
    leaves = jax.tree.leaves(abstract)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


class _Microbatch(NamedTuple):
    """Holds the bytes that one microbatch takes."""

    stream: float  # a block's input
    products: float  # what else a block keeps with `remat=matmuls`
    everything: float  # and with `none`
    working: float  # what a block holds while its gradient is taken
    logits: float


def _microbatch(step_config: StepConfig) -> _Microbatch:
    setup, shape, length = step_config.setup, step_config.setup.shape, step_config.seq_len
    rows, size = step_config.microbatch_rows // row_shards(setup.mesh), setup.dtype.itemsize
    tensor, tokens = setup.mesh.shape["tensor"], rows * length
    stream, hidden = tokens * shape.n_embd * size, tokens * shape.inner * size / tensor
    pairs = tokens * shape.n_head * min(length, (length + QUERY_BLOCK) / 2) / tensor  # scored
    products = stream * (1 + 4 / tensor) + hidden + 8 * tokens * shape.n_head
    products += tokens * shape.lora_rank * len(shape.lora_targets) * size
    mask = 0
    if setup.kernel != "xla":  # cuDNN takes packed rows' mask as a bias
        pairs = 0
        mask = tokens * length * size * (step_config.packed > 0 and setup.kernel == "cudnn")
    everything = products + 6 * stream + hidden + pairs * size + mask
    if setup.dropout:
        everything += 2 * stream / size
    working = everything + 2 * hidden + 4 * stream + pairs * (4 + size)
    logits = loss.chunk_tokens(setup, rows * length) * loss.table_rows(setup) * (4 + size) / tensor
    return _Microbatch(stream, products, everything, working, logits)


def _numbers(step_config: StepConfig) -> tuple[float, float]:
    """Returns the weights in one block and in the output table, as a device gathers them."""
    shape, tensor = step_config.setup.shape, step_config.setup.mesh.shape["tensor"]
    block = shape.n_embd * (4 * shape.n_embd + 2 * shape.inner)
    return block / tensor, loss.table_rows(step_config.setup) * shape.n_embd / tensor


def _adapters(step_config: StepConfig) -> int:
    """Returns the number of weights in one block's adapters."""
    return sum(math.prod(x.dims[1:]) for name, x in step_config.tensors.items() if is_adapter(name))


def _narrowed_weights(step_config: StepConfig) -> float:
    """A TPU's compiler casts all weights once, outside the loop over the blocks."""
    setup = step_config.setup
    if step_config.weights == setup.compute or setup.platform != "tpu":
        return 0
    return (
        setup.shape.n_layer
        * _numbers(step_config)[0]
        * setup.dtype.itemsize
        / setup.mesh.shape["fsdp"]
    )


def _gradients(step_config: StepConfig) -> float:
    """Returns the bytes of the gradients' sums, which last through an update."""
    mesh, total = step_config.setup.mesh, 0.0
    for name, tensor in step_config.trained.items():
        count = math.prod(tensor.trained_dims) / (mesh.shape["fsdp"] * mesh.shape["tensor"])
        if not is_stacked(name):
            total += 4 * count
        elif step_config.step_kind == "standard":
            total += count * (4 if step_config.microbatches > 1 else tensor.dtype.itemsize)
    return total


def step(step_config: StepConfig) -> int:
    """Returns the bytes that an update needs beside the state."""
    setup, one, (block, table) = step_config.setup, _microbatch(step_config), _numbers(step_config)
    trained, size = setup.shape.n_layer - step_config.frozen_layers, setup.dtype.itemsize
    layers = setup.shape.n_layer if "wte" in step_config.trained else trained
    if step_config.step_kind == "layerwise":
        k = step_config.keep_every
        kept = (-(-layers // k) + (k if k > 1 else 0) + 3) * step_config.microbatches * one.stream
    else:
        each = {"full": 0, "matmuls": one.products, "none": one.everything}[setup.remat]
        kept = (layers + 3) * one.stream + trained * each + _narrowed_weights(step_config)
    # On a mesh each device gathers the table, sums its own gradient, and lays that out anew.
    own_sum = 12 * table * (setup.mesh.size > 1)
    gradient = 8 * (_adapters(step_config) or block)  # a frozen matrix gets none
    working = max(one.working + gradient + size * block, one.logits + size * table + own_sum)
    return _with_margin(step_config, _gradients(step_config) + kept + working)


def traffic(step_config: StepConfig) -> float:
    """Returns the bytes of weights and gradients that a device sends for one microbatch.

    Sharded weights are gathered in the compute type for the forward and again for the backward
    pass. Gradients are float32; they are scattered over `fsdp`, and summed over `data`.
    """
    setup, (block, table) = step_config.setup, _numbers(step_config)
    data, fsdp, tensor = (setup.mesh.shape[axis] for axis in AXES)
    weights = setup.dtype.itemsize * (setup.shape.n_layer * block + table)
    gradients = 4 * sum(math.prod(x.trained_dims) for x in step_config.trained.values()) / tensor
    return (1 - 1 / fsdp) * (2 * weights + gradients) + 2 * (1 - 1 / data) * gradients / fsdp


def validation(step_config: StepConfig) -> int:
    """Returns the bytes that validation needs beside the state."""
    one, (block, table) = _microbatch(step_config), _numbers(step_config)
    size = step_config.setup.dtype.itemsize
    most = max(one.working / 2 + size * block, one.logits + size * table + 2 * one.stream)
    return _with_margin(step_config, most + _narrowed_weights(step_config))


def sampling(step_config: StepConfig, length: int, room: int, free: int) -> int:
    """Returns what a sample needs, with the whole copy of sharded weights if `free` holds one."""
    setup = step_config.setup
    copy = batching.gathered_bytes(setup, abstract_state(step_config).weights, length, room, free)
    narrowed = setup.dtype.itemsize * sum(_numbers(step_config)) + _narrowed_weights(step_config)
    return copy + _with_margin(step_config, batching.row_bytes(setup, length, room) + narrowed)


def _with_margin(step_config: StepConfig, size: float) -> int:
    return int(_MARGIN * size) + _WORKSPACE[step_config.setup.platform]
