"""Scores given tokens, in batches that are sharded like training's."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax import sharding
from gpt2_jax.data.dataset import Batch, Split
from gpt2_jax.inference.generation import bucket
from gpt2_jax.model import gpt2
from gpt2_jax.model.gpt2 import Weights
from gpt2_jax.model.hardware import Hardware
from gpt2_jax.model.loss import token_scores
from gpt2_jax.model.setup import Setup
from gpt2_jax.weights.placement import to_devices

PASS_TOKENS = {"cpu": 1024, "gpu": 8192, "tpu": 8192}  # on one device


class Example(NamedTuple):
    ids: np.ndarray
    counts: np.ndarray  # for each id after the first, whether predicting it is scored


class Totals(NamedTuple):
    loss: float = 0.0
    tokens: int = 0
    examples: int = 0
    exact: int = 0  # examples whose every scored token is the likeliest


@functools.partial(jax.jit, static_argnums=(0, 3))
def row_scores(setup: Setup, weights: Weights, batch: Batch, most: int = 0) -> jax.Array:
    """[3, rows]: the summed loss, the tokens scored, and those that were not the likeliest.

    If no row scores more than `most` tokens, the others need no logits.
    """
    hidden, (_, targets, counts) = gpt2.hidden_states(setup, weights, batch.inputs), batch
    if 0 < most < counts.shape[1]:
        counts, places = jax.lax.top_k(counts, most)
        hidden = jnp.take_along_axis(hidden, places[..., None], axis=1)
        targets = jnp.take_along_axis(targets, places, axis=1)
    losses, likeliest = token_scores(setup, weights["wte"], hidden, targets)
    sums = jnp.stack([losses * counts, counts, ~likeliest * counts]).sum(-1)
    return jax.lax.with_sharding_constraint(sums, sharding.replicated(setup.mesh))


def _scored(setup: Setup, weights: Weights, batch: Batch, most: int = 0) -> np.ndarray:
    placed = Batch(*(to_devices(x, sharding.by_rows(setup.mesh)) for x in batch))
    return np.asarray(row_scores(setup, weights, placed, most), np.float64)


def spread(split: Split, most: int) -> list[int]:
    """At most `most` sequences, evenly over the split."""
    places = np.linspace(0, split.sequences - 1, min(most, split.sequences))
    return places.round().astype(int).tolist()


def mean_loss(setup: Setup, weights: Weights, split: Split, most: int, rows: int) -> float:
    chosen = spread(split, most)
    chosen += [split.sequences] * (-len(chosen) % rows)  # padding
    batches = (split.ordered(chosen[i : i + rows]) for i in range(0, len(chosen), rows))
    loss, tokens, _ = sum(_scored(setup, weights, batch).sum(1) for batch in batches)  # type: ignore
    return float(loss / max(tokens, 1))


def totals(setup: Setup, weights: Weights, examples: Iterable[Example]) -> Totals:
    result, hardware = np.zeros(4), Hardware.of(setup.mesh.devices.flat[0])
    for batch in _batches(setup, iter(examples)):
        kernel, _ = hardware.kernel(setup.shape, batch.inputs.shape[1], setup.compute, 0)
        most = bucket(int(batch.weights.sum(1).max()), 8, batch.inputs.shape[1])
        how = dataclasses.replace(setup, kernel=kernel)
        loss, tokens, misses = _scored(how, weights, batch, most)
        result += loss.sum(), tokens.sum(), (tokens > 0).sum(), ((tokens > 0) & (misses == 0)).sum()
    return Totals(float(result[0]), *map(int, result[1:]))


def padded_length(setup: Setup, length: int) -> int:
    step = 32 if length <= 128 else 128
    return min(setup.shape.n_ctx, -(-length // step) * step)


def _batches(setup: Setup, examples: Iterator[Example]) -> Iterator[Batch]:
    """Examples of a like length go together."""
    waiting: dict[int, list[Example]] = {}

    def rows(length: int) -> int:
        return max(1, PASS_TOKENS[setup.platform] // length) * sharding.row_shards(setup.mesh)

    def batch(length: int) -> Batch:
        ids = np.zeros((rows(length), length + 1), np.int32)
        counts = np.zeros((rows(length), length), np.float32)
        for row, example in enumerate(waiting.pop(length)):
            ids[row, : len(example.ids)], counts[row, : len(example.counts)] = example
        return Batch(ids[:, :-1], ids[:, 1:], counts)

    for example in examples:
        length = padded_length(setup, len(example.counts))
        waiting.setdefault(length, []).append(example)
        if len(waiting[length]) == rows(length):
            yield batch(length)
    yield from map(batch, list(waiting))


@functools.partial(jax.jit, static_argnums=0)
def all_logits(setup: Setup, weights: Weights, ids: jax.Array) -> jax.Array:
    """Of the first row: [length, vocabulary]."""
    logits = gpt2.logits(setup, weights, gpt2.hidden_states(setup, weights, ids))[0]
    return jax.lax.with_sharding_constraint(logits, sharding.replicated(setup.mesh))
