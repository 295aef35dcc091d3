"""GPT-2. Weights are a flat dict under the names of `shape.stacked_shapes`."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jax.ad_checkpoint import checkpoint_name

from gpt2_jax.model import attention, noise
from gpt2_jax.model.products import product
from gpt2_jax.model.setup import Setup
from gpt2_jax.model.shape import is_stacked
from gpt2_jax.sharding import ROWS, constrain

Weights = dict[str, jax.Array]

REMAT_POLICIES = {
    "full": jax.checkpoint_policies.nothing_saveable,
    "matmuls": jax.checkpoint_policies.save_only_these_names("product"),
    "none": jax.checkpoint_policies.everything_saveable,
}


def layer_norm(x: jax.Array, gain: jax.Array, bias: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)  # the residual stream's square overflows float16
    x -= x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) * gain + bias


# The modules only declare shapes: first values come from a SOURCE or from `initial.py`.
class Norm(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        gain = self.param("g", nn.initializers.ones, x.shape[-1:])
        return layer_norm(x, gain, self.param("b", nn.initializers.zeros, x.shape[-1:]))


class Dense(nn.Module):
    how: Setup
    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("w", nn.initializers.zeros, (x.shape[-1], self.features))
        bias = self.param("b", nn.initializers.zeros, (self.features,))
        y = product("bti,io->bto", self.how, False, x.astype(self.how.dtype), kernel) + bias
        split = None if self.name == "c_proj" else "tensor"
        y = constrain(y.astype(self.how.dtype), self.how.mesh, ROWS, None, split)
        return checkpoint_name(y, "product")


class Attention(nn.Module):
    how: Setup

    @nn.compact
    def __call__(self, x: jax.Array, keys: jax.Array | None, past: attention.Past | None) -> tuple:
        rows, length, width = x.shape
        heads = self.how.shape.n_head
        q, k, v = (  # each [rows, heads, length, head size]
            part.reshape(rows, length, heads, -1).swapaxes(1, 2)
            for part in jnp.split(Dense(self.how, 3 * width, name="c_attn")(x), 3, axis=-1)
        )
        q *= (width // heads) ** -0.5
        if past is None:
            mixed = attention.attend(self.how, q, k, v, keys)
        else:
            mixed = attention.attend_to_past(self.how, q, k, v, past)
        return Dense(self.how, width, name="c_proj")(mixed.swapaxes(1, 2).reshape(x.shape)), (k, v)


class MLP(nn.Module):
    how: Setup

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = Dense(self.how, 4 * x.shape[-1], name="c_fc")(x)
        hidden = jax.nn.gelu(hidden.astype(jnp.float32), approximate=True)
        return Dense(self.how, x.shape[-1], name="c_proj")(hidden)


class Block(nn.Module):
    """x: [rows, length, width]; keys: [rows] or None. Returns x and its attention's (k, v)."""

    how: Setup

    @nn.compact
    def __call__(
        self, x: jax.Array, keys: jax.Array | None, past: attention.Past | None = None
    ) -> tuple[jax.Array, tuple]:
        rate, x = self.how.dropout, x.astype(jnp.float32)
        inner_keys = None if keys is None else noise.fold(keys, 0)
        y, present = Attention(self.how, name="attn")(Norm(name="ln_1")(x), inner_keys, past)
        x += noise.dropout(y.astype(jnp.float32), keys, 1, rate)
        y = MLP(self.how, name="mlp")(Norm(name="ln_2")(x))
        x += noise.dropout(y.astype(jnp.float32), keys, 2, rate)
        return constrain(x.astype(self.how.dtype), self.how.mesh, ROWS), present


def _variables(weights: Mapping[str, jax.Array]) -> dict[str, Any]:
    blocks = {name: value for name, value in weights.items() if is_stacked(name)}
    return {"params": unflatten_dict(blocks, sep="/")["h"]}


def layer_keys(keys: jax.Array | None, layer: Any) -> jax.Array | None:
    return None if keys is None else noise.fold(keys, layer + 1)  # 0 is the embedding's


def one_layer(stacks: Any, layer: Any) -> Any:
    """The blocks' entries of a dict of weights or statistics, at one layer."""
    blocks = {name: value for name, value in stacks.items() if is_stacked(name)}
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, layer, keepdims=False), blocks)


def embed(
    setup: Setup, weights: Weights, ids: jax.Array, keys: jax.Array | None, start: Any = 0
) -> jax.Array:
    """ids: [rows, length], from position `start` ([rows, 1] or a scalar) on."""
    positions = start + jnp.arange(ids.shape[1])
    x = weights["wte"][ids].astype(jnp.float32) + weights["wpe"][positions]
    x = noise.dropout(x, keys, 0, setup.dropout)
    return constrain(x.astype(setup.dtype), setup.mesh, ROWS)


def block(
    setup: Setup,
    layer: Weights,
    x: jax.Array,
    keys: jax.Array | None,
    past: attention.Past | None = None,
) -> Any:
    return Block(setup).apply(_variables(layer), x, keys, past)


def blocks(
    setup: Setup, stacks: Weights, x: jax.Array, keys: jax.Array | None, first: int = 0
) -> jax.Array:
    """Runs the blocks from `first` to the last, whose weights `stacks` holds."""
    layers = jnp.arange(first, setup.shape.n_layer)
    recomputed = nn.remat(Block, policy=REMAT_POLICIES[setup.remat], prevent_cse=False)
    stack = nn.scan(recomputed, variable_axes={"params": 0}, length=len(layers))
    return stack(setup).apply(_variables(stacks), x, layer_keys(keys, layers[:, None]))[0]


def final_norm(setup: Setup, weights: Weights, x: jax.Array) -> jax.Array:
    return layer_norm(x, weights["ln_f/g"], weights["ln_f/b"]).astype(setup.dtype)


def hidden_states(setup: Setup, weights: Weights, ids: jax.Array) -> jax.Array:
    """ids: [rows, length] to [rows, length, width], without dropout."""
    x = blocks(setup, weights, embed(setup, weights, ids, None), None)
    return final_norm(setup, weights, x)


def logits(setup: Setup, weights: Weights, hidden: jax.Array) -> jax.Array:
    return product("btd,vd->btv", setup, True, hidden, weights["wte"])
