"""Builds the trainer's optimizer as one optax transformation, for a loop of one's own."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict

from gpt2_jax.model.config import is_adapter, is_stacked
from gpt2_jax.model.tensors import Selection, Weights
from gpt2_jax.step.optimizers import Optimizer, Schedule, Slots, for_tensor

Select = Callable[[int, int], Selection]  # from the blocks and the vocabulary of the tree


def chain(
    settings: Optimizer, shares: Schedule, rate: Callable[[int], float], select: Select
) -> optax.GradientTransformation:
    """Returns the optimizer for `GPT2`'s tree of parameters. What is frozen gets updates of zero.

    An update's learning rate is `rate` of the model's width, times its share in `shares`.
    """
    return optax.chain(
        _directions(settings, rate, select),
        optax.scale_by_learning_rate(lambda count: shares.rate_with(jnp, count + 1)),
    )


def _directions(
    settings: Optimizer, rate: Callable[[int], float], select: Select
) -> optax.GradientTransformation:
    def trained(tree: optax.Params) -> dict[str, slice]:
        flat = flatten_dict(tree, sep="/")
        layers = max((len(x) for name, x in flat.items() if is_stacked(name)), default=0)
        selection = select(layers, len(flat.get("wte", ())))
        adapters = any(map(is_adapter, flat))
        rows = {name: selection.rows(name, len(x), adapters) for name, x in flat.items()}
        return {name: slice(own.start, own.stop) for name, own in rows.items() if own}

    def parts(tree: optax.Params) -> Weights:
        flat = flatten_dict(tree, sep="/")
        return {name: flat[name][rows].astype(jnp.float32) for name, rows in trained(tree).items()}

    def rule(name: str, x: jax.Array) -> optax.GradientTransformation:
        if not is_stacked(name):
            return for_tensor(settings, name, x.shape)
        return optax.GradientTransformation(*map(jax.vmap, for_tensor(settings, name, x.shape[1:])))

    def init(params: optax.Params) -> dict[str, Slots]:
        return {name: rule(name, x).init(x) for name, x in parts(params).items()}

    def update(
        grads: optax.Updates, state: dict[str, Slots], params: optax.Params
    ) -> tuple[optax.Updates, dict[str, Slots]]:
        weights, own, rows = parts(params), parts(grads), trained(params)
        if settings.clip_norm:
            own = optax.clip_by_global_norm(settings.clip_norm).update(own, optax.EmptyState())[0]
        new = {name: rule(name, x).update(own[name], state[name], x) for name, x in weights.items()}

        peak = rate(_width(params))

        def whole(path: jax.tree_util.KeyPath, grad: jax.Array) -> jax.Array:
            name, still = "/".join(key.key for key in path), jnp.zeros_like(grad)
            return (
                still.at[rows[name]].set((peak * new[name][0]).astype(grad.dtype))
                if name in new
                else still
            )

        return jax.tree.map_with_path(whole, grads), {name: new[name][1] for name in new}

    return optax.GradientTransformation(init, update)


def _width(params: optax.Params) -> int:
    """Returns the model's width, or 1 for a part of a model that does not show it."""
    flat = flatten_dict(params, sep="/")
    return next((x.shape[-1] for name, x in flat.items() if name.startswith(("wte", "ln_f"))), 1)
