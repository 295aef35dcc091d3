"""Data from memory, and a corpus row by row."""

import numpy as np
import pyarrow
import pytest

from gpt2_jax.data import memory, records
from gpt2_jax.data.dialogue import DEFAULT_TEMPLATE
from gpt2_jax.errors import UserError
from tests.data.helpers import (
    byte_tokenizer,
    data_config,
    documents_of,
    json_lines,
    opened,
    write,
)
from tests.support import oracle

TEXTS = ["Fog, then sun", "two\r\nlines", "Café 🌍"]
ROWS = [{"id": i, "text": text} for i, text in enumerate([*TEXTS, None])]
ASKED, ANSWERED = {"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "Soon."}


def fingerprint(value, **keys):
    return opened(memory.stored(value, data_config(**keys)), **keys).fingerprint


def test_the_same_texts_give_the_same_tokens_from_memory_and_from_files(tmp_path):
    expected = fingerprint(write(tmp_path / "a.jsonl", json_lines(ROWS)))
    paths = [write(tmp_path / f"{9 - i}.txt", text) for i, text in enumerate(TEXTS)]
    table = pyarrow.Table.from_pylist(ROWS)
    values = [TEXTS, iter(TEXTS), np.array(TEXTS), ROWS, table, table["text"], table.to_pydict()]
    for value in [*values, paths, tuple(map(str, paths))]:
        assert fingerprint(value) == expected, value
    assert fingerprint(list(enumerate(TEXTS)), columns="id,text") == expected
    assert memory.stored(list(TEXTS), data_config()) == memory.stored(TEXTS, data_config())
    assert fingerprint(TEXTS[1:]) != expected


@pytest.mark.slow
def test_a_data_frame_and_its_empty_cells():
    frame = oracle("pandas").DataFrame(ROWS)
    for value in (frame, frame.convert_dtypes(), frame["text"], frame.convert_dtypes()["text"]):
        assert fingerprint(value) == fingerprint(TEXTS)


def test_a_word_that_a_file_bears_stays_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "poems/a.txt", "inside")
    for texts in (["poems"], ["a.txt", "b.txt"], ["and/or", "poems/a.txt is a file"]):
        assert documents_of(texts) == texts
    with pytest.raises(UserError, match="no file or folder .*poems/b.txt"):
        documents_of(["poems/a.txt", "poems/b.txt"])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "is empty"),
        (7, "not int"),
        ({"a", "b"}, "not set"),
        ({"text": "one row"}, "must hold columns"),
        (["a", object()], "row 2 is a object"),
    ],
)
def test_what_is_no_data_is_refused(value, message):
    with pytest.raises(UserError, match=message):
        memory.stored(value, data_config())


def test_rows_come_in_order_with_all_their_cells(tmp_path):
    content = '{"n": 1.5, "spans": [{"start": 0}], "a": "x"}\n{\n\n{"n": 2, "a": "\\ud83d"}\n'
    file = write(tmp_path / "a.jsonl", content)
    assert list(records.rows(file, data_config(skip_bad_rows=True))) == [
        (f"{file}, line 1", {"n": 1.5, "spans": [{"start": 0}], "a": "x"}),
        (f"{file}, line 4", {"n": 2, "a": "\ufffd"}),
    ]
    assert records.input_files(tmp_path) == [file]


def prompts(rows, record=None, tok=None, **keys):
    return list(records.prompts(rows, data_config(**keys), record, tok or byte_tokenizer(), 99))


@pytest.mark.parametrize(
    ("row", "answer", "keys"),
    [
        ({"instruction": "Add.", "input": "1, 2", "output": "3"}, "output", {}),
        ({"instruction": "Wave.", "output": "o/"}, "output", {}),
        ({"prompt": "The sky is ", "completion": "blue"}, "completion", {}),
        ({"q": "The sky is ", "a": "blue"}, "a", {"prompt_column": "q"}),
        ({"by": "Ann", "text": "Hi"}, "text", {"template": "[[By {by}: ]]{text}"}),
        ({"a": "1", "b": "2", "c": "3"}, None, {"template": "[[{a}=]]{b}[[, so]] {c}"}),
        ({"prompt": [ASKED], "completion": [ANSWERED]}, "completion", {}),
        ({"messages": [ASKED, ANSWERED, ASKED, ANSWERED]}, None, {}),
    ],
)
def test_a_prompt_is_what_training_has_before_the_answer(tmp_path, gpt2, row, answer, keys):
    dataset = opened(write(tmp_path / "a.jsonl", json_lines([row])), gpt2, **keys)
    ids, true = dataset.train.prompt_and_answer(0)
    bare = {name: cell for name, cell in row.items() if name != answer}
    for record, own in ((dataset.template, {}), (None, keys)):
        whole, unanswered = (prompts([one], record, gpt2, **own)[0] for one in (row, bare))
        assert (whole.ids, whole.cells) == (ids, row)
        assert whole.answer.strip() == gpt2.decode(true).strip()
        assert unanswered.ids == ids
        assert (unanswered.answer is None) == (answer is not None)


@pytest.mark.parametrize(
    ("record", "keys", "row", "expected"),
    [
        (None, {}, "Once", "Once"),
        ({"row": "[[{author}:]] {text}"}, {}, "Ann", "Ann:"),
        ({"row": "[[{author}:]] {text}"}, {"column": "who"}, {"who": "Ann", "n": 1}, "Ann:"),
        ({"row": "Q: {q}\\nA: {a}"}, {}, {"q": "Why?"}, "Q: Why?\nA:"),
        ({"row": "Q: {q}\\nA: {a}"}, {}, {"q": "Why?", "a": "So."}, "Q: Why?\nA:"),
        (DEFAULT_TEMPLATE, {}, "Rain?", "User: Rain?\nBot:"),
    ],
)
def test_prompts_of_simple_rows(record, keys, row, expected):
    [prompt] = prompts([row], record, **keys)
    assert prompt.text == byte_tokenizer().decode(prompt.ids) == expected


def test_a_row_that_cannot_fill_the_template_is_named():
    with pytest.raises(UserError, match="row 1 has no column 'author'.*'who', 'n'"):
        prompts([{"who": "Ann", "n": 1}], {"row": "[[{author}:]] {text}"})
