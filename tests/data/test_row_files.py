import csv
import json
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_jax.data import row_files
from gpt2_jax.errors import UserError
from gpt2_jax.generation import sample_files
from gpt2_jax.generation.requests import Piece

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
        assert re.fullmatch(" *([+-][1,]*|[+-]+|[=@]) *", cell) or not cell.lstrip().startswith(
            tuple("=+-@")
        )


def test_numbers_and_lone_signs_stay_as_they_are():
    kept = ["+", "-", "++", "+/-", "=", "-1", "-.5", "+1e-3", "-1,000", "-5%"]
    assert list(map(row_files.cell, kept)) == kept
    assert all(row_files.cell(text) == f"'{text}" for text in ["=1", "+A1", "-1+1", "@SUM(A1)"])


@pytest.mark.parametrize("as_rows", [False, True])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("s.csv", 'prompt,text\r\na,"x,y"\r\n'),
        ("s.TSV", "prompt\ttext\r\na\tx,y\r\n"),
        ("s.jsonl", '{"prompt": "a", "text": "x,y"}\n'),
        ("s.json", '[\n{"prompt": "a", "text": "x,y"}\n]\n'),
        ("s.txt", "x,y\n"),
    ],
)
def test_the_extension_decides_how_samples_are_written(tmp_path, name, expected, as_rows):
    pieces, file = iter([Piece(0, "x,"), Piece(0, "y", "end")]), tmp_path / name
    assert sample_files.write(pieces, [{"prompt": "a"}], "text", 1, str(file), as_rows) == ["x,y"]
    assert file.read_bytes() == expected.encode()
    with pytest.raises(UserError, match="must end in"):
        sample_files.check_output(str(tmp_path / "s.xlsx"), [])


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
