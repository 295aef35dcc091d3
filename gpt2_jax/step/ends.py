"""The gradients at the two ends of the model: the objective's, and the embedding's."""

import functools

import jax
import jax.numpy as jnp

from gpt2_jax.model import gpt2, loss, noise
from gpt2_jax.model.config import EMBEDDINGS, is_stacked
from gpt2_jax.model.layers import Context
from gpt2_jax.model.tensors import Weights
from gpt2_jax.sharding import like_weight
from gpt2_jax.step.microbatches import Pass
from gpt2_jax.step.state import StepConfig
from gpt2_jax.tasks.objective import Outputs, Terms


def objective_gradients(
    recipe: StepConfig, weights: Weights, sums: Weights, x: jax.Array, one: Pass, shares: Terms
) -> tuple[jax.Array, Weights, jax.Array]:
    """From the last block's output: the loss, the larger sums, and the gradient of `x`."""
    setup, table = recipe.setup, recipe.setup.shape.output_table
    own = {name: weights[name] for name in sums if not (is_stacked(name) or name in EMBEDDINGS)}
    hidden, pull = jax.vjp(lambda own, x: gpt2.final_norm(setup, weights | own, x), own, x)

    def total(own: Weights, hidden: jax.Array, token_losses: jax.Array) -> jax.Array:
        outputs = Outputs(one.context.tokens, hidden, token_losses, one.context.keys)
        terms = recipe.objective.losses(setup, weights | own, outputs, one.labels)
        return jnp.asarray(sum(shares[term] * terms[term] for term in terms))

    targets, token_losses = recipe.layout.targets(one.labels), jnp.zeros(x.shape[:2])
    if targets is not None:
        # A loss that is linear in these has factors that do not depend on them. Then the compiler
        # drops this line, and the logits are computed once.
        token_losses, _ = loss.token_scores(setup, weights[table], hidden, targets)
    grads, hidden_grad, factors = jax.grad(total, (0, 1, 2))(own, hidden, token_losses)
    if targets is not None:
        first = recipe.tensors[table].trained.start
        token_losses, more, table_sum = loss.losses_and_gradients(
            setup, weights[table], hidden, targets, factors, sums.get(table), first
        )
        hidden_grad += more
        sums = sums if table_sum is None else sums | {table: table_sum}
    norm_grads, x_grad = pull(hidden_grad)
    sums = sums | {name: sums[name] + grads[name] + norm_grads[name] for name in own}
    return total(own, hidden, token_losses), sums, x_grad


def embedding_gradients(
    recipe: StepConfig, sums: Weights, context: Context, x_grad: jax.Array
) -> Weights:
    """Adds to the sums in place, where a vjp would fill another array of the table's size."""
    setup, (ids, positions, segments, _) = recipe.setup, context.tokens
    x_grad = noise.dropout(x_grad.astype(jnp.float32), context.keys, positions, 0, setup.dropout)
    sums, like = dict(sums), functools.partial(like_weight, mesh=setup.mesh, name="wte")
    if "wte" in sums:
        first, outside = recipe.tensors["wte"].trained.start, len(sums["wte"])
        rows = jnp.where(ids >= first, ids - first, outside)
        sums["wte"] = like(sums["wte"].at[rows].add(x_grad, mode="drop"))
    if "wpe" in sums and segments is None:  # a scatter is slow on a TPU
        sums["wpe"] = sums["wpe"].at[: ids.shape[1]].add(x_grad.sum(0))
    elif "wpe" in sums:
        sums["wpe"] = like(sums["wpe"].at[positions].add(x_grad))
    return sums
