import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gpt2_jax.step.optimizers import Optimizer, Schedule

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
}


@pytest.mark.parametrize("dims", [(40,), (130, 200), (200, 130), (130, 130), (20, 30)])
@pytest.mark.parametrize("name", PAIRS)
def test_agrees_with_optax(name, dims):
    ours, theirs = PAIRS[name]
    weight, *grads = jnp.asarray(np.random.default_rng(0).normal(size=(6, *dims)), jnp.float32)
    expected, slots, state = weight, ours.empty_slots(dims), theirs.init(weight)
    for size, grad in zip([1, 0.1, 5, 1, 0.01], grads, strict=True):
        grad = (size * grad).at[3].set(0)  # as for a position that no sequence reaches
        weight, slots = ours.apply(weight, grad, slots, RATE)
        change, state = theirs.update(grad, state, expected)
        expected += change
    np.testing.assert_allclose(weight, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["adafactor", "sm3", "sgd"])
def test_no_statistic_is_as_large_as_its_matrix(name):
    assert sum(x.size for x in PAIRS[name][0].empty_slots((200, 300)).values()) <= 501


def test_schedule_warms_up_decays_and_stays_at_its_floor():
    schedule, cosine = Schedule(1.0, "cosine", 4, 14), optax.cosine_decay_schedule(1.0, 10, 0.1)
    expected = [0.25, 0.5, 0.75, 1.0, *map(cosine, range(20))]
    np.testing.assert_allclose([schedule.rate(step) for step in range(1, 25)], expected, 1e-6)
    assert Schedule(0.5).rate(1) == 0.5
