import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gpt2_jax.model import attention
from gpt2_jax.model.hardware import Hardware
from gpt2_jax.model.setup import Setup
from gpt2_jax.model.shape import Shape
from tests import tiny


def output_and_gradients(attend, rows, heads, length, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    q, k, v, grad = (jnp.asarray(rng.normal(size=(rows, heads, length, 64)), dtype) for _ in "qkvg")

    @jax.jit
    def both(q, k, v):
        output, pull = jax.vjp(attend, q, k, v)
        return jnp.stack([output, *pull(grad)]).astype(jnp.float32)

    return both(q / 8, k, v)


def ours(**options):
    setup = Setup(tiny.SHAPE, options.pop("mesh", None) or tiny.mesh(), **options)
    return lambda q, k, v: attention.attend(setup, q, k, v, None)


@pytest.mark.parametrize("length", [1, 77, 256, 600])
def test_blocks_agree_with_plain_attention(length):
    def plain(*parts):
        parts = (x.swapaxes(1, 2) for x in parts)
        return jax.nn.dot_product_attention(*parts, scale=1.0, is_causal=True).swapaxes(1, 2)

    expected = output_and_gradients(plain, 2, 3, length)
    np.testing.assert_allclose(output_and_gradients(ours(), 2, 3, length), expected, atol=1e-4)


@pytest.mark.parametrize("sizes, rows, length", [((1, 1, 1), 1, 384), ((2, 2, 2), 4, 128)])
def test_splash_agrees_with_xla_in_interpret_mode(sizes, rows, length):
    splash = ours(kernel="splash", mesh=tiny.mesh(*sizes))
    expected = output_and_gradients(ours(), rows, 3, length)
    np.testing.assert_allclose(output_and_gradients(splash, rows, 3, length), expected, atol=1e-4)


def test_dropout_keeps_the_mean_and_has_the_right_gradient():
    setup, keys = Setup(tiny.SHAPE, tiny.mesh(), dropout=0.25), jnp.arange(2, dtype=jnp.uint32)
    q, k = np.random.default_rng(0).normal(size=(2, 2, 2, 300, 8)).astype(np.float32) / 3
    output = attention.attend(setup, q, k, jnp.ones_like(q), keys)
    assert output.std() > 0.01 and float(output.mean()) == pytest.approx(1, abs=0.02)

    def along(t):
        return jnp.square(attention.attend(setup, q * (1 + t), k + t * q, q - t * k, keys)).sum()

    slope = (along(1e-2) - along(-1e-2)) / 2e-2
    assert float(jax.grad(along)(0.0)) == pytest.approx(float(slope), rel=5e-3)


V5E, H100, T4 = (
    Hardware("tpu", "TPU v5 lite", "bfloat16"),
    Hardware("gpu", "NVIDIA H100 80GB HBM3", "bfloat16"),
    Hardware("gpu", "Tesla T4", "float16"),
)


@pytest.mark.parametrize(
    "hardware, length, compute, dropout, expected",
    [
        (V5E, 1024, "auto", 0, "splash"),
        (V5E, 1000, "auto", 0, "xla"),
        (V5E, 1024, "auto", 0.1, "xla"),
        (V5E, 1024, "float32", 0, "xla"),
        (H100, 1024, "auto", 0, "cudnn"),
        (T4, 1024, "auto", 0, "xla"),
    ],
)
def test_kernel_choice(hardware, length, compute, dropout, expected):
    compute = hardware.compute_type(compute)
    assert hardware.kernel(Shape(48, 25, 1600), length, compute, dropout)[0] == expected
