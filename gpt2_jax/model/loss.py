"""Cross-entropy against the tied embedding, a few positions at a time.

hidden: [rows, length, width]; targets and their weights: [rows, length].
"""

import functools

import jax
import jax.numpy as jnp

from gpt2_jax.model.attention import MASKED
from gpt2_jax.model.products import contract
from gpt2_jax.model.setup import Setup
from gpt2_jax.sharding import ROWS, constrain, like_weight, row_shards

MOST_CHUNK_TOKENS = 2048  # on one device


def chunk_count(rows: int, length: int) -> int:
    """For the rows of one device."""
    return min(length, max(2, -(-rows * length // MOST_CHUNK_TOKENS)))


def _chunks(setup: Setup, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """[rows, length, ...] to [chunks, rows, positions, ...], padded with zeros."""
    rows, length = arrays[0].shape[:2]
    count = chunk_count(-(-rows // row_shards(setup.mesh)), length)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % count)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, count, -1, *x.shape[2:]).swapaxes(0, 1)

    return tuple(map(split, arrays))


def _joined(chunks: jax.Array, length: int) -> jax.Array:
    return chunks.swapaxes(0, 1).reshape(chunks.shape[1], -1, *chunks.shape[3:])[:, :length]


def _table(setup: Setup, wte: jax.Array) -> jax.Array:
    table = wte.astype(setup.dtype)
    if setup.platform == "gpu":  # tensor cores want aligned sizes; a TPU pads by itself
        table = jnp.pad(table, [(0, -len(table) % 128), (0, 0)])
    return constrain(table, setup.mesh, "tensor")


def _softmax(setup: Setup, table: jax.Array, hidden: jax.Array, targets: jax.Array) -> tuple:
    """Returns the logits, their log-sum-exp, and each target's loss."""
    logits = constrain(
        contract("btd,vd->btv", setup, hidden, table), setup.mesh, ROWS, None, "tensor"
    )
    if len(table) > setup.shape.n_vocab:
        logits = jnp.where(jnp.arange(len(table)) < setup.shape.n_vocab, logits, MASKED)
    total = jax.nn.logsumexp(logits, axis=-1)
    return logits, total, total - jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]


def token_scores(
    setup: Setup, wte: jax.Array, hidden: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each target's loss, and whether it is the likeliest token."""
    table = _table(setup, wte)

    def score(chunk: tuple) -> tuple[jax.Array, jax.Array]:
        logits, _, losses = _softmax(setup, table, *chunk)
        return losses, logits.argmax(-1) == chunk[1]

    losses, likeliest = jax.lax.map(score, _chunks(setup, hidden, targets))
    return _joined(losses, targets.shape[1]), _joined(likeliest, targets.shape[1])


def loss_and_gradients(
    setup: Setup,
    wte: jax.Array,
    hidden: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    wte_grad: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The weighted sum of losses, its gradient for `hidden`, and `wte_grad` plus that for `wte`.

    A chunk's gradient is taken while its logits are at hand, so none is computed twice.
    """
    table = _table(setup, wte)

    def add(wte_grad: jax.Array | None, chunk: tuple) -> tuple:
        hidden, targets, weights = chunk
        logits, total, losses = _softmax(setup, table, hidden, targets)
        is_target = jnp.arange(len(table)) == targets[..., None]
        grad = (jnp.exp(logits - total[..., None]) - is_target) * weights[..., None]
        if wte_grad is not None:
            wte_grad += contract("btv,btd->vd", setup, grad, hidden)[: len(wte)]
            wte_grad = like_weight(wte_grad, setup.mesh, "wte")
        hidden_grad = contract("btv,vd->btd", setup, grad, table, wide=False)
        return wte_grad, (jnp.sum(losses * weights), hidden_grad.astype(hidden.dtype))

    parts: tuple[jax.Array, jax.Array]
    wte_grad, parts = jax.lax.scan(add, wte_grad, _chunks(setup, hidden, targets, weights))
    return parts[0].sum(), _joined(parts[1], targets.shape[1]), wte_grad


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def summed_loss(
    setup: Setup, wte: jax.Array, hidden: jax.Array, targets: jax.Array, weights: jax.Array
) -> jax.Array:
    return jnp.sum(token_scores(setup, wte, hidden, targets)[0] * weights)


def _forward(setup: Setup, wte: jax.Array, *batch: jax.Array) -> tuple:
    hidden, targets, weights = batch
    zeros = jnp.zeros(wte.shape, jnp.float32)
    loss, hidden_grad, wte_grad = loss_and_gradients(setup, wte, hidden, targets, weights, zeros)
    return loss, (jnp.asarray(wte_grad, wte.dtype), hidden_grad)


def _backward(setup: Setup, grads: tuple, scale: jax.Array) -> tuple:
    return *((grad * scale).astype(grad.dtype) for grad in grads), None, None


summed_loss.defvjp(_forward, _backward)
