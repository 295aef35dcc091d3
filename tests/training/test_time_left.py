"""The time left, on a clock that the tests move."""

import re

import jax
import pytest

from gpt2_jax.config.keys import TrainConfig
from gpt2_jax.training import time_left
from gpt2_jax.training.time_left import TimeLeft

SECONDS = {"validation": 7, "sample": 30, "save": 4}
NOTHING = {"eval_every": 0, "sample_every": 0, "save_every": 0, "save_minutes": 0, "patience": 0}


def after_ten_updates(improving=False, deadline=1e9, **train):
    """Of a hundred that take 2 s each. Every activity has run once, and compiled for a minute."""
    clock = [0.0]
    left = TimeLeft(
        TrainConfig(**NOTHING | {"steps": 100} | train), True, deadline, lambda: clock[0]
    )
    for activity, seconds in SECONDS.items():
        with left.timing(activity):
            for event, *span in [
                ("jaxpr_trace", 5, 9),
                ("jaxpr_trace", 0, 20),
                ("backend", 20, 60),
            ]:
                jax.monitoring.record_event_time_span(f"/jax/core/compile/{event}_duration", *span)
            clock[0] += 60 + seconds
    for seconds in [50, *[2] * 9]:
        left.updated(seconds)
    assert left.after(100, improving) == 0
    return left.after(10, improving)


@pytest.mark.parametrize(
    "settings, beside_updates",
    [
        ({}, 4),
        ({"eval_every": 10}, 9 * 7 + 4),
        ({"sample_every": 40}, 3 * 30 + 4),  # at 40, 80 and the end
        ({"eval_every": 20, "save_every": 50}, 5 * 7 + 2 * 4),
        ({"eval_every": 20, "save_every": 50, "improving": True}, 5 * 7 + 6 * 4),
        ({"eval_every": 30, "patience": 2, "improving": True}, 4 * 7 + 4 * 4),
        ({"eval_every": 30, "improving": True}, 4 * 7 + 4),
        ({"save_minutes": 1}, 3 * 4),
    ],
)
def test_all_that_is_still_due_counts(settings, beside_updates):
    assert after_ten_updates(**settings) == 90 * 2 + beside_updates


def test_the_deadline_ends_it():
    assert after_ten_updates(deadline=3 * 60 + sum(SECONDS.values()) + 45) == 45


def test_jax_reports_its_compiling():
    function = jax.jit(lambda x: x + 1)
    for compiles in (True, False):
        with time_left._compile_spans() as spans:
            function(1.0)
        assert bool(spans) == compiles


@pytest.mark.slow
def test_the_progress_line_has_the_rate_and_the_time(
    small, one_device, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(TimeLeft, "_usual", lambda self, kind: SECONDS.get(kind, 2))
    small.call(tmp_path, {"steps": 4, "save_every": 0})
    lines = re.findall(r"Step (\d)/4: loss \S+, lr (\S+), .*, (\S+) left", capsys.readouterr().err)
    assert [lines[0], lines[-1]] == [("1", "1.50e-03", "00:10"), ("4", "3.00e-03", "00:00")]
