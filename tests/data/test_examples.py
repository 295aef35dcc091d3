"""Documents as examples, and the held-out part as a draw."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_jax.data import holdout
from gpt2_jax.data.dataset import holds_rows
from tests.data.helpers import (
    EOT,
    byte_tokenizer,
    data_config,
    examples_of,
    json_lines,
    opened,
    write,
)

DRAW = {"holdout": "random", "validation_fraction": 0.1}


def sides(file, **keys):
    dataset = opened(file, **DRAW | keys)
    return examples_of(dataset.train), examples_of(dataset.validation)


def test_each_document_is_an_example_from_its_own_start(tmp_path):
    ids = np.array(byte_tokenizer().encode(f"one{EOT}{EOT}three"), "<u2").tobytes()
    for name, content in {
        "a.csv": "text\none\nthree",
        "a.txt": f"one{EOT}three",
        "a.bin": ids,
    }.items():
        dataset = opened(write(tmp_path / name, content), examples=True)
        assert examples_of(dataset.train) == [f"[[{EOT}]]one", f"[[{EOT}]]three"]
        assert (dataset.train.examples, dataset.documents) == (True, 2)
        assert dataset.train.lengths().tolist() == [4, 6]
    batch = dataset.with_seq_len(2).train.ordered(range(9))  # a long one goes on in further rows
    assert byte_tokenizer().decode(batch.targets[batch.weights > 0]) == f"one{EOT}three{EOT}"
    assert not opened(tmp_path / "a.csv").train.examples


@pytest.mark.parametrize(
    ("name", "content", "keys", "expected"),
    [
        ("a.csv", "text\na", {}, True),
        ("a.js", 'x.y = [{"text": "a"}]', {}, True),
        ("a.txt", "a\nb\n" * 99, {}, False),
        ("a.txt", "a\nb\n", {"documents": "lines"}, True),
        ("a.txt", f"a joke{EOT}" * 60, {}, True),
        ("a.txt", f"{'a book ' * 600}{EOT}" * 60, {}, False),
        ("a.bin", b"\1\0", {}, False),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_rows_are_told_from_running_text(tmp_path, name, content, keys, expected):
    assert holds_rows(data_config(train=write(tmp_path / name, content), **keys)) is expected


def test_a_sorted_file_is_held_out_evenly_with_duplicates_on_one_side(tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "_BLOCK", 37)
    texts = [f"row {i // 3:03}" for i in range(900)]
    file = write(tmp_path / "a.jsonl", json_lines(texts))
    train, held_out = ([x[-7:] for x in side] for side in sides(file, examples=True))
    assert sorted(train + held_out) == texts
    assert (len(held_out), set(train) & set(held_out)) == (90, set())
    assert 100 < np.mean([int(text[4:]) for text in held_out]) < 200
    dataset = opened(file, **DRAW)  # the same holds for running text
    train, held_out = (
        byte_tokenizer().decode(split.stream()).split(EOT)[:-1]
        for split in (dataset.train, dataset.validation)
    )
    assert (sorted(train + held_out), set(train) & set(held_out)) == (texts, set())


def test_the_draw_never_changes(tmp_path):
    """Runs resume by it."""
    file = write(tmp_path / "a.jsonl", json_lines({"input": i, "output": "yes"} for i in range(50)))
    assert [text[2:-6] for text in sides(file)[1]] == ["13", "16", "24", "26", "47"]
    assert opened(file, **DRAW).fingerprint == opened(file, **DRAW, seq_len=3).fingerprint


def test_rows_of_one_prompt_stay_on_one_side(tmp_path):
    rows = [{"prompt": f"{i % 100:02}?", "completion": f"{i:03}"} for i in range(300)]
    train, held_out = sides(write(tmp_path / "a.jsonl", json_lines(rows)))
    assert len(held_out) == 30
    assert not {text[:5] for text in train} & {text[:5] for text in held_out}


@pytest.mark.parametrize("counts", [[40] * 5, [5] * 40, [150, 30, 12, 5, 2, 1], [25] * 300])
def test_few_prompts_with_many_rows_are_conditions_and_each_is_learned(tmp_path, counts):
    rows = [{"by": f"{i:03}", "text": f"{j:03}"} for i, n in enumerate(counts) for j in range(n)]
    file = write(tmp_path / "a.jsonl", json_lines(rows))
    train, held_out = sides(file, template="[[{by}:]] {text}")
    assert len({text[:5] for text in train}) == len(counts)
    assert len(held_out) == len(rows) // 10 and not set(train) & set(held_out)


def test_whole_prompts_can_be_asked_for(tmp_path):
    rows = [{"prompt": f"{i % 5}?", "completion": f"{i:03}"} for i in range(200)]
    file = write(tmp_path / "a.jsonl", json_lines(rows))
    held_out = examples_of(opened(file, **DRAW | {"holdout": "prompts"}).validation)
    assert len(held_out) == 40 and len({text[:4] for text in held_out}) == 1


def test_one_prompt_for_all_still_leaves_a_held_out_part(tmp_path):
    file = write(tmp_path / "a.jsonl", json_lines(f"{i % 100:02}" for i in range(200)))
    train, held_out = sides(file, template="[[Joke:]] {text}")
    assert (len(held_out), set(train) & set(held_out)) == (20, set())


def test_one_long_text_holds_out_its_end(tmp_path):
    file = write(tmp_path / "a.txt", "Some words. " * 200)
    drawn, end = opened(file, **DRAW), opened(file, validation_fraction=0.1)
    assert drawn.fingerprint == end.fingerprint


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 9)), min_size=1), st.integers(1, 99))
def test_a_draw_takes_whole_groups_and_never_all(items, wanted):
    groups, sizes = np.array(items).T
    held = holdout.draw(holdout.group_keys(bytes([g]) for g in groups), sizes, wanted)
    if held is not None:
        assert not set(groups[held]) & set(groups[~held])
        assert wanted / 2 <= sizes[held].sum() <= 2 * wanted
        assert not held.all()
