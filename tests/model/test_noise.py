import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_jax.model import noise
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.model.tensors import initializer

COUNT = 2**16


@given(st.floats(2**-20, 2**20, width=32), st.sampled_from([-1, 1]), st.integers(0, 2**32 - 1))
def test_rounding_is_unbiased_and_picks_a_neighbour(size, sign, seed):
    value, gap = sign * size, 2.0 ** (np.floor(np.log2(size)) - 7)
    rounded = np.float64(noise.round_stochastically(jnp.full(COUNT, value), noise.fold(seed, 1)))
    assert np.abs(rounded - value).max() < gap
    assert rounded.mean() == pytest.approx(value, abs=5 * gap / 2 / COUNT**0.5)


def test_rounding_of_one_element_is_unbiased_over_steps():
    keys = noise.fold(0, jnp.arange(COUNT))[:, None]
    draws = np.float64(noise.bits(keys, (8,))) / 2**32
    np.testing.assert_allclose(draws.mean(0), 0.5, atol=0.006)
    np.testing.assert_allclose(np.corrcoef(draws.T), np.eye(8), atol=0.02)


def test_rounding_leaves_a_bfloat16_value_alone():
    values = jnp.asarray(np.random.default_rng(0).normal(size=COUNT), jnp.bfloat16)
    rounded = noise.round_stochastically(values.astype(jnp.float32), noise.fold(3, 1))
    np.testing.assert_array_equal(rounded, values)


def test_dropout_masks_depend_on_the_row_key_and_site_alone():
    ones, keys = jnp.ones((3, 100, 100)), noise.fold(7, jnp.arange(3))
    keys, at = keys[:, None], jnp.arange(100)[None]
    masks = np.array([noise.dropout(ones, keys, at, site, 0.3) > 0 for site in (0, 1)]).reshape(
        6, -1
    )
    np.testing.assert_allclose(masks.mean(1), 0.7, atol=0.02)
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(6), atol=0.04)
    np.testing.assert_array_equal(
        noise.dropout(ones[2:], keys[2:], at, 0, 0.3).ravel() > 0, masks[2]
    )


@pytest.mark.parametrize(
    "name, spread",
    [("wte", 0.02), ("wpe", 0.01), ("h0/mlp/c_fc/w", 0.02), ("h1/mlp/c_proj/w", 0.005)],
)
def test_initial_spread(name, spread):
    values = initializer(name, (200, 200), ModelConfig(8, 2, 200)).on_host(name, (200, 200), 0)
    assert values.std() == pytest.approx(spread, 0.02)
