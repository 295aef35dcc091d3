import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from gpt2_jax import GPT2
from gpt2_jax.model.config import ModelConfig, stacked_shapes

pytestmark = pytest.mark.slow
SIZES = {"n_layer": 2, "n_head": 2, "n_embd": 64, "n_ctx": 16, "n_vocab": 99}
IDS = np.random.default_rng(0).integers(99, size=(3, 10))


@pytest.fixture(scope="module")
def variables():
    return jax.jit(GPT2(**SIZES).init)(jax.random.key(0), IDS)


def test_init_is_gpt2s(variables):
    flat = flatten_dict(variables["params"], sep="/")
    assert {name: x.shape for name, x in flat.items()} == stacked_shapes(ModelConfig(**SIZES))
    spreads = {"wte": 0.02, "wpe": 0.01, "h/mlp/c_fc/w": 0.02, "h/attn/c_proj/w": 0.01}
    assert {name: float(flat[name].std()) for name in spreads} == pytest.approx(spreads, rel=0.07)
    assert (flat["h/ln_1/g"] == 1).all() and not flat["h/mlp/c_fc/b"].any()
    assert not np.allclose(*flat["h/mlp/c_fc/w"])


def test_the_mean_of_mapped_gradients_is_the_batchs(variables):
    def loss(variables, ids):
        logits = GPT2(**SIZES).apply(variables, ids[..., :-1])
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), ids[..., 1:, None], -1).mean()

    value, whole = jax.jit(jax.value_and_grad(loss))(variables, IDS)
    each = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(variables, IDS)
    assert float(value) == pytest.approx(np.log(99), abs=0.1)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a.mean(0), b, atol=1e-6), each, whole)


def test_dropout_needs_a_key(variables):
    module, same = GPT2(**SIZES, dropout=0.5), np.tile(IDS[:1], (2, 1))
    without = jax.jit(module.apply)(variables, same)
    noisy = jax.jit(module.apply)(variables, same, rngs={"dropout": jax.random.key(1)})
    assert np.allclose(*without, atol=1e-6) and not np.allclose(*noisy, atol=1e-3)
    with pytest.raises(ValueError, match="context is 16"):
        module.apply(variables, np.zeros((1, 17), int))
