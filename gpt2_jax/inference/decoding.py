"""The compiled parts of generation: filling the key-value cache, and the decoding loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gpt2_jax.inference.filters import Filters, choose
from gpt2_jax.model import gpt2, noise
from gpt2_jax.model.attention import Past
from gpt2_jax.model.gpt2 import Weights
from gpt2_jax.model.layers import Context
from gpt2_jax.model.setup import Setup
from gpt2_jax.model.shape import is_stacked
from gpt2_jax.model.tokens import Tokens
from gpt2_jax.sharding import ROWS, constrain, replicated

MOST_STEPS = 16  # tokens between two looks at the text

# Keys and values, each [layers, rows, heads, room, head size], or a list by layer.
Cache = Any


class Cursor(NamedTuple):
    token: Any  # [rows]; the newest, which is not in the cache yet
    position: Any  # [rows]; of that token
    seen: Any  # [rows, vocabulary]
    keys: Any  # [rows]
    drawn: Any  # how many tokens every row has drawn


class Unstacked(NamedTuple):
    """Weights with each block apart. A CPU would copy a block out of its stack for every token."""

    rest: Weights
    layers: list[Weights]


def unstacked(setup: Setup, weights: Weights) -> Unstacked:
    def narrow(name: str, x: jax.Array) -> jax.Array:
        return (
            x.astype(setup.dtype) if name == setup.shape.output_table or name.endswith("/w") else x
        )

    return Unstacked(
        {name: narrow(name, x) for name, x in weights.items() if not is_stacked(name)},
        [
            {name: narrow(name, x) for name, x in gpt2.one_layer(weights, layer).items()}
            for layer in range(setup.shape.n_layer)
        ],
    )


def _outside_blocks(weights: Weights | Unstacked) -> Weights:
    return weights.rest if isinstance(weights, Unstacked) else weights


def _over_layers(function: Callable, weights: Weights | Unstacked, x: Any, cache: Cache) -> tuple:
    """`function(weights, x, number, cache)` of a block gives x and an output; all are returned."""
    if not isinstance(weights, Unstacked):
        stacks = {name: value for name, value in weights.items() if is_stacked(name)}
        return jax.lax.scan(
            lambda x, item: function(item[0], x, *item[1:]),
            x,
            (stacks, jnp.arange(len(stacks["h/ln_1/g"])), cache),
        )
    outputs = []
    for index, layer in enumerate(weights.layers):
        x, output = function(layer, x, index, cache and cache[index])
        outputs.append(output)
    return x, outputs


@functools.partial(jax.jit, static_argnums=(0, 1))
def prefill(setup: Setup, room: int, weights: Weights | Unstacked, ids: jax.Array) -> Cache:
    """ids: [rows, length], padded at the end. Decoding overwrites what the padding leaves."""

    def fill(layer: Weights, x: jax.Array, number: Any, _: None) -> tuple:
        x, present = gpt2.block(setup, layer, x, number, context)
        spare = [(0, 0), (0, 0), (0, room - ids.shape[1]), (0, 0)]
        return x, tuple(constrain(jnp.pad(part, spare), setup.mesh, ROWS) for part in present)

    context = Context(Tokens.plain(ids))
    x = gpt2.embed(setup, _outside_blocks(weights), context)
    return _over_layers(fill, weights, x, None)[1]


def next_logits(
    setup: Setup, weights: Weights | Unstacked, cache: Cache, token: jax.Array, position: jax.Array
) -> tuple[jax.Array, Cache]:
    """Feeds one token a row. Returns [rows, vocabulary] and the longer cache."""
    rest = _outside_blocks(weights)

    def through(layer: Weights, x: jax.Array, number: Any, past: tuple) -> tuple:
        return gpt2.block(setup, layer, x, number, context._replace(past=Past(*past, position)))

    def write(stored: jax.Array, new: jax.Array) -> jax.Array:
        rows = jnp.arange(len(token))
        return stored.at[..., rows, :, position, :].set(jnp.moveaxis(new[..., 0, :], -3, 0))

    context = Context(Tokens.plain(token[:, None], position[:, None]))
    x = gpt2.embed(setup, rest, context)
    x, present = _over_layers(through, weights, x, cache)
    logits = gpt2.logits(setup, rest, gpt2.final_norm(setup, rest, x))
    return logits[:, 0], jax.tree.map(write, cache, present)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def decode(
    setup: Setup,
    weights: Weights | Unstacked,
    cache: Cache,
    cursor: Cursor,
    filters: Filters,
    vocabulary: Any,
    steps: Any,
) -> tuple[jax.Array, Cache, Cursor]:
    """Draws `steps` tokens a row, below `vocabulary`, into the start of [rows, MOST_STEPS]."""
    rows, ids = len(cursor.token), jnp.arange(setup.shape.n_vocab)

    def one(step: jax.Array, carry: tuple) -> tuple:
        tokens, cache, (token, position, seen, keys, drawn) = carry
        logits, cache = next_logits(setup, weights, cache, token, position)
        logits = jnp.where(ids < vocabulary, logits, -jnp.inf)  # an embedding may be padded
        token = choose(logits, seen, filters, noise.fold(keys, drawn))
        cursor = Cursor(token, position + 1, seen | (ids == token[:, None]), keys, drawn + 1)
        return tokens.at[:, step].set(token), cache, cursor

    tokens = jnp.zeros((rows, MOST_STEPS), jnp.int32)
    tokens, cache, cursor = jax.lax.fori_loop(0, steps, one, (tokens, cache, cursor))
    tokens, cursor = jax.lax.with_sharding_constraint((tokens, cursor), replicated(setup.mesh))
    return tokens, cache, cursor
