"""The comparison of tools/checks/same_results.py."""

import pytest

from tools.checks.same_results import compare

OLD = {"batches": ["a", "b"], "losses": {"loss at 1": 2.0}, "memory": 100}


@pytest.mark.parametrize(
    ("change", "printed"),
    [
        ({"losses": {"loss at 1": 2.000005}, "memory": 99}, "agrees"),
        ({"batches": ["b", "a"]}, "the batches differ"),
        ({"losses": {"loss at 1": 2.00002}}, "loss at 1 was 2.0 and is 2.00002"),
        ({"losses": {"loss at 1": float("nan")}}, "loss at 1 was 2.0 and is nan"),
        ({"losses": {}}, "loss at 1 was 2.0 and is None"),
        ({"memory": 101}, "the step took 100 bytes and takes 101"),
    ],
)
def test_only_rounding_and_less_memory_agree(change, printed, capsys):
    assert compare({"tag": OLD}, {"tag": OLD | change}) == (printed == "agrees")
    assert capsys.readouterr().out == f"tag: {printed}\n"


def test_a_missing_case_is_no_agreement():
    assert not compare({"tag": OLD}, {}) and not compare({}, {})
