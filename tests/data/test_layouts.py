"""Templates, and the layouts that are recognised by their fields."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_jax.data import templates
from gpt2_jax.data.dialogue import DEFAULT_TEMPLATE
from gpt2_jax.errors import UserError
from tests.data.helpers import EOT, documents_of, examples_of, json_lines, opened, tokens_of, write
from tests.support import oracle

QUOTE = {"by": {"name": "Ann", "jobs": ["poet", "cook"]}, "Text": "Be {brief} [[ok]]", "n": 1.50}
ASKED, ANSWERED = {"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "Soon."}
CHAT = "[[User: Rain?\nBot:]] Soon."


def examples(tmp_path, rows, **keys):
    return examples_of(opened(write(tmp_path / "a.jsonl", json_lines(rows)), **keys).train)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("[[{by.name}:]] {text}", "[[Ann:]] Be {brief} [[ok]]"),
        ("[[{by.name}: ]]{n}", "[[Ann:]] 1.5"),
        (r"[[{by.jobs.1}\n]]{by.jobs.-2}" + EOT, "[[cook\n]]poet"),
        (r"[[[{n}]]]{{a}} \[\[ \\n", "[[[1.5]]]{a} [[ \\n"),
        ("{by.name} [[is a]] {by.jobs.0}[[.]]", f"[[{EOT}]]Ann[[ is a]] poet[[.]]"),
    ],
)
def test_a_template_marks_what_is_not_learned(tmp_path, template, expected):
    assert examples(tmp_path, [QUOTE], template=template) == [expected]


def test_a_template_without_brackets_gives_plain_text_of_any_rows(tmp_path):
    table = write(tmp_path / "a.csv", "Quotes\n\nwho;said\nAnn;Hi\nBo;Ho\n")
    assert documents_of(table, template="{who}: {said}") == ["Ann: Hi", "Bo: Ho"]
    text = write(tmp_path / "a.txt", "one\ntwo\n")
    assert documents_of(text, template="- {text}", documents="lines") == ["- one", "- two"]
    assert opened(table, template="{who}!").template == {"row": "{who}!"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"template": "[[{text}"}, "does not close"),
        ({"template": "{text}]]"}, "too many"),
        ({"template": "{text"}, "belongs to no field"),
        ({"template": "words"}, "names no field"),
        ({"template": "[[{text}]]"}, "nothing to learn"),
        ({"template": "{by.age}"}, "no column 'by.age'.*'by.name', 'by.jobs', 'Text'"),
        ({"template": "{text.__class__}"}, "no column"),
        ({"template": "{text}", "column": "n"}, "cannot apply beside"),
        ({"columns": "a,A"}, "repeated name"),
        ({"token_dtype": "float32"}, "Choose from: uint8"),
        ({"cache_dir": "~nobody-has-this-name/x"}, "nobody-has-this-name"),
    ],
)
def test_a_bad_key_is_named(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        examples(tmp_path, [QUOTE], **keys)


@given(st.text("a. {}[]\\\n", min_size=1), st.text("ab {}[]\\\n").filter(str.strip))
def test_any_name_can_be_a_field_and_a_cell_stays_text(name, cell):
    template = templates.parse(f"[[Q:]]{templates.field(name)}")
    assert template.fill({name: cell}, "") == [(False, "Q:"), (True, cell)]


@pytest.mark.parametrize("keys", [{}, {"prompt_column": "prompt"}])
def test_a_prompts_last_space_belongs_to_the_answer(tmp_path, gpt2, keys):
    file = write(tmp_path / "a.csv", "prompt,completion\nThe grass is ,green\n")
    dataset = opened(file, gpt2, **keys)
    assert dataset.train.prompt_and_answer(0) == (gpt2.encode("The grass is"), [4077])
    assert dataset.train.stream().tolist() == [*gpt2.encode("The grass is green"), 50256]
    assert dataset.template == {"row": "[[{prompt}]]{completion}"}


@pytest.mark.parametrize("names", [("input", "output"), ("Context", "Response")])
def test_alpaca_keeps_its_input_and_names_what_it_leaves(tmp_path, capsys, names):
    extra, output = names
    rows = [{"instruction": "Greet.", extra: "", output: "Hi", "note": ""}]
    rows += [{"instruction": "Add.", extra: "one, 2", output: "3", "note": "easy"}]
    rows += [{"instruction": "Wave.", output: "o/"}]
    assert examples(tmp_path, rows) == [
        "[[### Instruction:\nGreet.\n\n### Response:\n]]Hi",
        "[[### Instruction:\nAdd.\n\n### Input:\none, 2\n\n### Response:\n]]3",
        "[[### Instruction:\nWave.\n\n### Response:\n]]o/",
    ]
    for _ in range(2):  # the second time from the cache
        said = capsys.readouterr().err
        assert "Alpaca's layout" in said
        assert "hold text: 'note'." in said
        examples(tmp_path, rows)
    assert documents_of(tmp_path / "a.jsonl", column=output) == ["Hi", "3", "o/"]
    assert f"hold text: 'instruction', {extra!r}" in capsys.readouterr().err


def pieces(message):
    halves = message["content"][:2], message["content"][2:]
    return message | {"content": [{"type": "text", "text": half} for half in halves]}


@pytest.mark.parametrize("name", ["lines.jsonl", "one.json", "list.json", "a.parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "Rain?"}, {"from": "gpt", "value": "Soon."}]},
        {"id": 1, "conversation": [ASKED | {"role": "User"}, ANSWERED]},
        {"messages": [pieces(ASKED), pieces(ANSWERED)]},
        {"prompt": [ASKED], "completion": [ANSWERED]},
        {"prompt": [ASKED], "completion": "Soon."},
    ],
)
def test_dialogues_are_the_same_in_every_layout(tmp_path, name, row):
    file = write(tmp_path / name, json.dumps([row] if name == "list.json" else row))
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array([row])), file)
    dataset = opened(file)
    assert (examples_of(dataset.train), dataset.template) == ([CHAT], DEFAULT_TEMPLATE)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps([ASKED, ANSWERED])),
        ("a.json", json.dumps({"messages": {"0": [ASKED, ANSWERED]}})),
        ("a.csv", f'id,messages\n1,"{[ASKED, ANSWERED]}"'),
        ("a.tsv", f"id\tmessages\n1\t{json.dumps([ASKED, ANSWERED])}"),
    ],
    ids=["bare", "columns", "pandas", "json"],
)
def test_a_dialogue_outside_a_row_or_spelled_out_in_a_cell(tmp_path, name, content):
    assert examples_of(opened(write(tmp_path / name, content)).train) == [CHAT]


def test_replies_in_a_prompt_or_of_weight_0_are_not_learned(tmp_path):
    expected = [f"[[User: Rain?\nBot: Soon.{EOT}User: Rain?\nBot:]] Soon."]
    unwanted = ANSWERED | {"weight": 0}
    talk = [ASKED, unwanted, ASKED, ANSWERED | {"weight": 1}, ASKED, unwanted]
    assert examples(tmp_path, [{"messages": talk}, {"messages": [ASKED, unwanted]}]) == expected
    row = {"prompt": [ASKED, ANSWERED, ASKED], "completion": [ANSWERED]}
    assert examples(tmp_path, [row]) == expected


def test_a_picture_in_a_message_is_a_bad_row(tmp_path):
    picture = ASKED | {"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    rows = [{"messages": [picture, ANSWERED]}, {"messages": [ASKED, ANSWERED]}]
    with pytest.raises(UserError, match="line 1: cannot read the message.*skip_bad_rows"):
        examples(tmp_path, rows)
    assert examples(tmp_path, rows, skip_bad_rows=True) == [CHAT]


TELEGRAM = [
    {"id": 1, "type": "service", "actor": "Ann", "text": ""},
    {"id": 2, "type": "message", "from": "Ann", "text": "Up early."},
    {"id": 3, "type": "message", "from": "Bo", "text": ["So ", {"type": "bold", "text": "late."}]},
]
POSTS = [("Ann", "Up early."), ("Bo", "So late.")]
DISCORD = [{"author": {"name": a}, "content": b, "embeds": [{"text": "x"}] * 3} for a, b in POSTS]
TWEETS = json.dumps([{"tweet": {"full_text": b, "user": {"name": a}}} for a, b in POSTS], indent=1)
CHATS = [{"name": "Nobody", "messages": []}, {"name": "Us", "messages": TELEGRAM}]
EXPORTS = {
    "telegram.json": ({"name": "Us", "id": 7, "messages": TELEGRAM}, "text", "from"),
    "all_chats.json": (
        {"about": "Hi", "pictures": [{"a": "b"}], "chats": {"list": CHATS}},
        "text",
        "from",
    ),
    "chats.jsonl": (json_lines(CHATS), "text", "from"),
    "discord.json": ({"guild": {"name": "g"}, "messages": DISCORD}, "content", "author.name"),
    "by_path.json": ({"n": 2, "messages": DISCORD}, "messages.content", "messages.author.name"),
    "tweets.js": (f"window.YTD.tweets.part0 = {TWEETS}", "full_text", "user.name"),
    "TWEETS.JS": (f"\ufeffvar t =\r\n{TWEETS};\r\n", "tweet.full_text", "tweet.user.name"),
    "export.csv": ("Author,Date,Content\nAnn,1,Up early.\nBo,2,So late.\n", "content", "author"),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_of_chats_and_posts(tmp_path, name):
    content, column, author = EXPORTS[name]
    file = write(tmp_path / name, content if isinstance(content, str) else json.dumps(content))
    assert documents_of(file) == documents_of(file, column=column) == ["Up early.", "So late."]
    found = opened(file, template=f"[[{{{author}}}:]] {{{column}}}").train
    assert examples_of(found) == ["[[Ann:]] Up early.", "[[Bo:]] So late."]
    with pytest.raises(UserError, match="no column 'nothing'"):
        documents_of(file, column="nothing")


def test_a_program_stays_text_and_has_no_columns(tmp_path, capsys):
    code = 'const a = [{"text": "b"}];\nrun(a)\n'
    assert documents_of(write(tmp_path / "a.js", code)) == [code]
    with pytest.raises(UserError, match="a.txt has no columns, so data.column=body"):
        opened(write(tmp_path / "a.txt", "held out"), column="body")
    opened(
        write(tmp_path / "a.csv", "id,body\n1,b\n"), column="body", validation=tmp_path / "a.txt"
    )
    assert "data.column=body does not apply" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("orient", ["split", "records", "index", "columns", "values", "table"])
def test_json_of_pandas(tmp_path, orient):
    pandas, file = oracle("pandas"), tmp_path / "a.json"
    keys = {"columns": "prompt,completion"} if orient == "values" else {}
    pandas.DataFrame({"prompt": ["a:", "b:"], "completion": ["c", "d"]}).to_json(
        file, orient=orient
    )
    assert examples_of(opened(file, **keys).train) == ["[[a:]]c", "[[b:]]d"]
    for one in (pandas.DataFrame({"joke": ["a", "b"]}), pandas.Series(["a", "b"], name="joke")):
        one.to_json(file, orient=orient)
        assert documents_of(file) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json_lines([{"id": 0, "input_ids": [5, 6]}, {"id": 1, "input_ids": [7, 256]}])),
        ("a.json", "[[5, 6], [7]]"),
        ("a.csv", 'input_ids\n"[5, 6]"\n[7]\n'),
        (
            "a.jsonl",
            json_lines(
                {"input_ids": ids, "attention_mask": mask, "labels": labels}
                for ids, mask, labels in [([0, 5, 6], [0, 1, 1], [-100, 5, 6]), ([7], [1], [7])]
            ),
        ),
    ],
)
def test_columns_of_ids(tmp_path, name, content):
    assert tokens_of(write(tmp_path / name, content)) == [5, 6, 256, 7, 256]


def test_labels_beside_ids_are_their_mask(tmp_path):
    file = write(tmp_path / "a.jsonl", '{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}')
    split = opened(file).train
    assert (split.stream().tolist(), split.mask().tolist()) == ([1, 2, 3, 256], [0, 0, 1, 1])
    with pytest.raises(UserError, match="line 1 holds the id 300, outside the vocabulary"):
        opened(write(file, '{"input_ids": [1, 300]}'))
