import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gpt2_jax.step.optimizers import Optimizer, Schedule, for_tensor

RATE = 0.01
PLAIN = {"multiply_by_parameter_scale": False}
PAIRS = {
    "adafactor": (Optimizer("adafactor", epsilon=1e-30), optax.adafactor(RATE, **PLAIN)),
    "adafactor with momentum": (
        Optimizer("adafactor", 0.9, epsilon=1e-30),
        optax.adafactor(RATE, momentum=0.9, **PLAIN),
    ),
    "sm3": (Optimizer("sm3", epsilon=1e-8), optax.sm3(RATE, momentum=0)),
    "sm3 with momentum": (Optimizer("sm3", 0.9, epsilon=1e-8), optax.sm3(RATE, momentum=0.9)),
    "adamw": (
        Optimizer("adamw", 0.9, 0.95, 1e-8, 0.1),
        optax.adamw(RATE, b2=0.95, weight_decay=0.1),
    ),
    "sgd": (Optimizer("sgd"), optax.sgd(RATE)),
    "sgd with momentum": (Optimizer("sgd", 0.9), optax.sgd(RATE, 0.9)),
    "muon": (
        Optimizer("muon", 0.95, 0.999, 1e-8),
        optax.contrib.muon(RATE, consistent_rms=0.2, nesterov=True),
    ),
}


def followed(rule, rate, dims):
    """A weight after five updates."""
    weight, *grads = np.random.default_rng(0).normal(size=(6, *dims)).astype(np.float32)
    grads = (np.array(grads).T * np.float32([1, 0.1, 5, 1, 0.01])).T
    grads[:, 3:4] = 0  # as for a position that no sequence reaches

    def update(carry, grad):
        change, state = rule.update(grad, carry[1], carry[0])
        return (carry[0] + rate * change, state), None

    return jax.jit(lambda: jax.lax.scan(update, (weight, rule.init(weight)), grads)[0][0])()


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_agrees_with_optax(name):
    ours, theirs = PAIRS[name]
    for dims in [(130, 200), (200, 130), *[(1,), (40,), (130, 130), (1, 30)] * (name != "muon")]:
        found = followed(for_tensor(ours, "h/mlp/c_fc/w", dims), -RATE, dims)
        np.testing.assert_allclose(found, followed(theirs, 1, dims), atol=1e-6)


def test_muon_leaves_the_embedding_to_adam():
    found = followed(for_tensor(PAIRS["muon"][0], "wte", (20, 30)), -RATE, (20, 30))
    np.testing.assert_allclose(found, followed(optax.adam(RATE), 1, (20, 30)), atol=1e-6)


def slots(name, dims):
    return jax.eval_shape(for_tensor(PAIRS[name][0], "wte", dims).init, jnp.zeros(dims))


@pytest.mark.parametrize("name", ["adafactor", "sm3", "sgd"])
def test_no_statistic_is_as_large_as_its_matrix(name):
    assert sum(x.size for x in slots(name, (200, 300)).values()) <= 501


@pytest.mark.parametrize("name", PAIRS)
def test_a_tensor_of_one_element_has_every_statistic(name):
    assert slots(name, (1,)).keys() == slots(name, (2,)).keys()


def test_the_linear_schedule_falls_to_zero():
    schedule, linear = Schedule(1.0, "linear", 2, 12), optax.linear_schedule(1.0, 0.0, 10)
    expected = [0.5, 1.0, *map(linear, range(13))]
    np.testing.assert_allclose([schedule.rate(step) for step in range(1, 16)], expected, 1e-6)


def test_schedule_warms_up_decays_and_stays_at_its_floor():
    schedule, cosine = Schedule(1.0, "cosine", 4, 14), optax.cosine_decay_schedule(1.0, 10, 0.1)
    expected = [0.25, 0.5, 0.75, 1.0, *map(cosine, range(20))]
    np.testing.assert_allclose([schedule.rate(step) for step in range(1, 25)], expected, 1e-6)
    assert Schedule(0.5).rate(1) == 0.5
