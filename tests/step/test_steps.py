import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gpt2_jax.model.shape import is_matrix, is_stacked, split_name, tensor_shapes
from gpt2_jax.step import standard, update
from gpt2_jax.step.optimizers import Optimizer
from tests import tiny
from tests.support import oracle

KINDS = ["standard", "layerwise"]


@functools.cache
def reference(optimizer):
    losses = tiny.train(tiny.recipe(optimizer, dropout=0.1))[0]
    assert losses[-2] < losses[0] - 0.1  # the same batch, so agreement below means learning
    return losses


def same_losses(optimizer, **options):
    losses, _ = tiny.train(tiny.recipe(optimizer, dropout=0.1, **options))
    np.testing.assert_allclose(losses, reference(optimizer), atol=1e-3, rtol=0)


def torch_loss(model, recipe, step):
    torch = oracle("torch")
    tokens, labels, *_ = tiny.batch(recipe, step)
    arrays = tokens.ids, labels["targets"], labels["learned"]
    inputs, targets, weights = (torch.tensor(np.array(x[0])) for x in arrays)
    logits = model(inputs.long()).logits.transpose(1, 2)
    losses = torch.nn.functional.cross_entropy(logits, targets.long(), reduction="none")
    return (losses * weights).sum() / weights.sum()


def test_gradients_agree_with_transformers():
    recipe, model = tiny.recipe(), tiny.in_transformers()
    state = tiny.state(recipe)
    loss, grads = jax.jit(functools.partial(standard.gradients, recipe))(state, tiny.batch(recipe))
    expected = torch_loss(model, recipe, 1)
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), abs=1e-5)
    for name in tensor_shapes(tiny.SHAPE):
        stack, layer = split_name(name)
        theirs = model.get_parameter(tiny.torch_name(name)).grad.numpy()
        ours = grads[stack] if layer is None else grads[stack][layer]
        np.testing.assert_allclose(ours, theirs, atol=2e-6, rtol=1e-4, err_msg=name)


def test_clipping_decay_and_momentum_agree_with_torch():
    torch, model = oracle("torch"), tiny.in_transformers()
    recipe = tiny.recipe(Optimizer("sgd", momentum=0.9, clip_norm=0.5), micro_batch_size=6)
    sgd, expected = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for step in range(1, 6):
        sgd.zero_grad()
        expected.append(torch_loss(model, recipe, step))
        expected[-1].backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        sgd.step()
    losses, _ = tiny.train(dataclasses.replace(recipe, micro_batch_size=4), 5, rate=0.1)
    np.testing.assert_allclose(losses, [loss.item() for loss in expected], atol=1e-4)


@pytest.mark.parametrize("optimizer", ["adafactor", "sm3"])
@pytest.mark.parametrize(
    "options",
    [
        {"micro_batch_size": 2},
        {"micro_batch_size": 4},
        {"micro_batch_size": 1, "sizes": (2, 2, 2)},
        {"remat": "matmuls"},
        {"remat": "none"},
    ],
    ids=str,
)
def test_passes_mesh_and_remat_change_nothing(optimizer, options):
    same_losses(optimizer, **options)


@pytest.mark.parametrize("optimizer", ["adafactor", "sm3", "adamw", "sgd"])
def test_layerwise_agrees_with_standard(optimizer):
    same_losses(optimizer, step_kind="layerwise", micro_batch_size=1, sizes=(2, 2, 2))


@pytest.mark.parametrize(
    "options", [{}, {"keep_every": 2, "micro_batch_size": 4}, {"sizes": (1, 3, 1)}], ids=str
)
def test_layerwise_layouts_change_nothing(options):
    same_losses("adafactor", step_kind="layerwise", **options)


def test_dropout_follows_the_seed():
    assert tiny.train(tiny.recipe(dropout=0.1, seed=1), 1)[0][0] != reference("adafactor")[0]


@pytest.mark.parametrize("optimizer", ["adafactor", "adamw"])
def test_each_of_eight_devices_holds_an_eighth(optimizer):
    _, state = tiny.train(tiny.recipe(optimizer, sizes=(1, 8, 1), micro_batch_size=1), 1)
    leaves = jax.tree.leaves(state)
    whole = sum(leaf.nbytes for leaf in leaves)
    for device in range(8):
        assert sum(leaf.addressable_shards[device].data.nbytes for leaf in leaves) < 0.145 * whole


@pytest.mark.parametrize("embeddings", [False, True])
def test_frozen_weights_stay_identical_in_both_steps(embeddings):
    losses = {}
    for kind in KINDS:
        options = {"frozen_layers": 2, "embeddings": embeddings, "micro_batch_size": 3}
        recipe = tiny.recipe(step_kind=kind, dropout=0.1, **options)
        losses[kind], state = tiny.train(recipe, 4)
        for name, before in tiny.weights().items():
            same = np.asarray(before) == np.asarray(state.weights[name])
            if is_stacked(name):
                assert same[:2].all() and not same[2].all()
                assert all(len(slot) == 1 for slot in state.optimizer[name].values())
            else:
                assert same.all() == (name in ("wte", "wpe") and not embeddings)
                assert (name in state.optimizer) != same.all()
    np.testing.assert_allclose(*losses.values(), atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_weights_keep_updates_far_below_their_precision(kind):
    moved = {}
    for dtype in ("float32", "bfloat16"):
        recipe = tiny.recipe(step_kind=kind, weights=dtype)
        before = np.asarray(tiny.state(recipe).weights["h/mlp/c_fc/w"], np.float32)
        state = tiny.train(recipe, 4, rate=2e-6)[1]
        moved[dtype] = (np.asarray(state.weights["h/mlp/c_fc/w"], np.float32) - before).ravel()
        for name, weight in state.weights.items():
            assert weight.dtype == (dtype if is_matrix(name) else "float32")
        assert {x.dtype.name for x in jax.tree.leaves(state.optimizer)} == {"float32", "int32"}
    exact, rounded = moved.values()
    assert exact @ rounded / (exact @ exact) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("compute", ["bfloat16", "float16"])
def test_half_precision_follows_float32(compute, platform):
    losses, _ = tiny.train(tiny.recipe(dropout=0.1, compute=compute, platform=platform), 4)
    np.testing.assert_allclose(losses, reference("adafactor")[:4], atol=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_an_overflow_is_skipped_and_survived(kind):
    recipe = tiny.recipe(compute="float16", step_kind=kind, micro_batch_size=3)
    state = tiny.state(recipe)
    state = state._replace(loss_scale=state.loss_scale * 2**9)
    losses, state = tiny.train(recipe, 1, state)
    assert np.isnan(losses[0]) and state.loss_scale == 2**23
    for name, before in tiny.weights().items():
        np.testing.assert_array_equal(state.weights[name], before)
    losses, state = tiny.train(recipe, 12, state)
    assert losses[-2] < np.nanmax(losses)
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state))

    scale = float(state.loss_scale)
    state = state._replace(steady_steps=state.steady_steps * 0 + update.STEADY_STEPS - 1)
    assert tiny.train(recipe, 1, state)[1].loss_scale == 2 * scale


def test_layerwise_skips_a_bad_block_and_all_below_it():
    recipe = tiny.recipe(step_kind="layerwise")
    state = tiny.state(recipe)
    # The forward pass is as it was, but the square of block 1's gradient overflows.
    for name, factor in (("h/ln_2/g", 1e25), ("h/ln_2/b", 1e25), ("h/mlp/c_fc/w", 1e-25)):
        state.weights[name] = state.weights[name].at[1].multiply(factor)
    before = jax.tree.map(np.array, state.weights)
    losses, state = tiny.train(recipe, 1, state)
    same = before["h/attn/c_attn/w"] == np.asarray(state.weights["h/attn/c_attn/w"])
    assert np.isnan(losses[0]) and same.all(axis=(1, 2)).tolist() == [True, True, False]
    np.testing.assert_array_equal(state.weights["wte"], before["wte"])
