import csv
import json
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_jax.errors import UserError
from gpt2_jax.inference import row_files

TEXTS = st.text("=+-@\t\r\n \"',1aé", max_size=5)
ROWS = st.lists(st.dictionaries(TEXTS, TEXTS, min_size=1, max_size=3), min_size=1, max_size=4)


@given(ROWS)
def test_rows_come_back_in_order_and_no_cell_is_a_formula(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("rows")
    for name in ("a.csv", "a.jsonl"):
        with row_files.writer(str(folder / name), []) as write:
            list(map(write, rows))
    assert list(map(json.loads, (folder / "a.jsonl").read_bytes().splitlines())) == rows
    names = list(dict.fromkeys(name for row in rows for name in row))
    with open(folder / "a.csv", encoding="utf-8", newline="") as file:
        found = list(csv.reader(file))
    expected = [names, *([row.get(name, "") for name in names] for row in rows)]
    for cell, text in zip(sum(found, []), sum(expected, []), strict=True):
        assert cell in (text, f"'{text}")
        assert re.fullmatch("[+-]1+", cell) or not cell.lstrip().startswith(tuple("=+-@"))


def test_a_result_replaces_no_cell():
    row = {"prediction": 1, "model_prediction": 2}
    assert row_files.joined(row, {"prediction": 3}) == row | {"model_model_prediction": 3}


def test_a_table_is_not_held_in_memory(tmp_path):
    tracemalloc.start()
    with row_files.writer(str(tmp_path / "a.csv"), []) as write:
        for number in range(1000):
            write({"text": f"{number:10000}"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "a.csv").stat().st_size / 5


def test_a_failure_leaves_the_earlier_file(tmp_path):
    (file := tmp_path / "a.csv").write_text("old")
    with pytest.raises(UserError, match="columns"), row_files.writer(str(file), []) as write:
        write(dict.fromkeys(map(str, range(row_files.MOST_COLUMNS + 1))))
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "old"
