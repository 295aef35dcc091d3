"""The folders that models come with, against transformers."""

import json
import random

import pytest

from gpt2_jax import tokenizer
from gpt2_jax.errors import UserError
from tests.data.helpers import EOT
from tests.support import oracle
from tests.tokenizer.folders import (
    KINDS,
    awkward_texts,
    options,
    pair,
    saved,
    special,
    t5,
    whole,
    word_pieces,
)

ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def theirs_in(folder):
    return oracle("transformers").AutoTokenizer.from_pretrained(folder)


def assert_same_ids(ours, theirs, edit=str):
    for text in awkward_texts():
        # Where the vocabulary lacks it, that marker stands for the model's own end.
        spelled = (
            text if EOT in theirs.get_added_vocab() else text.replace(EOT, ours.token(ours.eot_id))
        )
        assert ours.encode(text) == theirs.encode(edit(spelled), add_special_tokens=False), text


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_ids_equal_transformers_before_and_after_an_export(kind, tmp_path):
    folder = saved(tmp_path / "model", KINDS[kind]())
    ours, original = tokenizer.load(folder), theirs_in(folder)
    exported = theirs_in(saved(tmp_path / "export", ours.huggingface_files(64)))
    for theirs in (original, exported):
        assert_same_ids(ours, theirs)
        start = ours.prompt(ours.encode("the cat"))
        assert theirs.encode("the cat")[: len(start)] == start
        assert len(theirs) == ours.vocab_size
    assert exported.model_max_length == 64
    assert set(original.all_special_tokens) - set(exported.all_special_tokens) <= {
        token.content for token in exported.added_tokens_decoder.values() if token.special
    }
    for role in ROLES:
        assert getattr(original, role) in (None, getattr(exported, role)), role
    assert original.eos_token_id in (None, ours.eot_id)
    ids = ours.encode("the cat sits, Tea?")
    assert ours.decode(ids) == original.decode(ids, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("kind", KINDS)
def test_all_that_a_tokenizer_knows_is_stored(kind, tmp_path):
    more = {"chat_template.jinja": "{{ 1 }}", "generation_config.json": {"top_k": 3}}
    ours = tokenizer.load(saved(tmp_path / "model", KINDS[kind]() | more)).with_added(["<z>"])
    assert (ours.format, ours.settings.generation) == (2, {"top_k": 3})
    for name, files in [("run", ours.files()), ("export", ours.huggingface_files())]:
        again = tokenizer.load(saved(tmp_path / name, files, **ours.config_ids()))
        assert (again.settings, again.fingerprint) == (ours.settings, ours.fingerprint), name


def test_openais_format_keeps_the_settings_too(tmp_path):
    files = pair(EOT, "<pad>") | options(pad_token="<pad>", chat_template="{{ 1 }}")
    ours = tokenizer.load(saved(tmp_path / "model", files))
    again = tokenizer.load(saved(tmp_path / "export", ours.openai_files()))
    assert (again.settings, again.encode("<pad>")) == (ours.settings, [1])


def test_gpt2s_own_folder_needs_nothing_new(tmp_path):
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    files = whole(EOT) | special(bos_token=EOT, eos_token=EOT, unk_token=EOT)
    files |= options("GPT2Tokenizer", model_max_length=64, pad_token=None)
    files["generation_config.json"] = {**ids, "_from_model_config": True, "use_cache": True}
    ours = tokenizer.load(saved(tmp_path, files, n_positions=64, **ids))
    assert ours.format == 1
    assert ours.files() == tokenizer.load(tmp_path, alone=True).files()
    manifest = json.loads(ours.files()["gpt2_jax_tokenizer.json"])
    assert manifest == {"format": 1, "kind": "tokenizers", "eot_id": 0, "added_tokens": []}


@pytest.mark.parametrize(
    ("config", "generation", "start", "ends", "pad"),
    [
        ({}, {}, 0, (0,), 0),
        ({"bos_token_id": 1, "eos_token_id": [2, 3], "pad_token_id": 3}, {}, 1, (2, 3, 0), 3),
        ({"eos_token_id": 0}, {"eos_token_id": [2, 70], "bos_token_id": 1}, 1, (0, 2, 70), 0),
        ({"bos_token_id": 50256, "eos_token_id": 50256, "pad_token_id": -1}, {}, 0, (0,), 0),
        ({"bos_token_id": None, "eos_token_id": "2", "pad_token_id": True}, {}, 0, (0,), 0),
    ],
)
def test_the_ids_of_a_models_configs(tmp_path, config, generation, start, ends, pad):
    files = whole(EOT, "<s>", "</s>", "<pad>") | {"generation_config.json": generation}
    ours = tokenizer.load(saved(tmp_path / "model", files, **config))
    apart = tokenizer.load(saved(tmp_path / "apart", files), model=tmp_path / "model")
    for tok in (ours, apart):
        assert (tok.start_id, tok.end_ids, tok.pad_id) == (start, ends, pad)
        assert (tok.prompt([]), tok.prompt([9])) == ([start], [9])


@pytest.mark.slow
def test_an_ordinary_word_is_neither_an_end_by_default_nor_hidden(tmp_path):
    vocabulary = {f"w{i}": i for i in range(50_300)} | {"</s>": 50_300}
    files = {"vocab.json": vocabulary, "merges.txt": "#version: 0.2"}
    ids = {"bos_token_id": 50256, "eos_token_id": 50256, "pad_token_id": 7}
    ours = tokenizer.load(saved(tmp_path, files, vocab_size=50_301, **ids))
    assert (ours.start_id, ours.end_ids, ours.pad_id) == (50_300, (50_300,), 7)
    assert ours.silent_ids == {50_300}


def test_word_pieces_start_and_end_as_berts(tmp_path):
    ours = tokenizer.load(saved(tmp_path, word_pieces(), eos_token_id=50256))
    assert (ours.prefix, ours.end_ids, ours.pad_id) == ((2,), (3,), 0)
    assert [ours.prompt(ours.encode(t)) for t in ("", "The", "[CLS]the")] == [[2], [2, 6], [2, 6]]


@pytest.mark.slow
def test_a_lower_cased_sentencepiece_folder(tmp_path):
    files = t5() | options("T5Tokenizer", extra_ids=0, do_lower_case=True)
    ours, theirs = tokenizer.load(saved(tmp_path, files)), theirs_in(tmp_path)
    assert_same_ids(ours, theirs, edit=str.lower)


@pytest.mark.parametrize("kind", ["whole", "T5's", "pair, named outside", "pair, added"])
def test_no_token_gets_an_id_beyond_the_embedding(kind, tmp_path, capsys):
    files = KINDS[kind]()
    rows = 75 if kind == "T5's" else 330
    if kind == "whole":
        grown = tokenizer.load(saved(tmp_path, files)).with_added(["<pad>"])
        files = {"tokenizer.json": grown.files()["tokenizer.json"]}
    assert tokenizer.load(saved(tmp_path, files, vocab_size=rows)).vocab_size == rows
    assert ("<pad>" in capsys.readouterr().err) == (kind != "T5's")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPT2Tokenizer", "BertTokenizer", "T5Tokenizer"])
def test_an_empty_tokenizer_is_none(name, tmp_path):
    getattr(oracle("transformers"), name)().save_pretrained(tmp_path)
    assert not tokenizer.present(tmp_path)
    for path in (tmp_path, tmp_path / "tokenizer.json"):
        with pytest.raises(UserError, match="is empty"):
            tokenizer.load(path)


def test_aitextgens_names(tmp_path):
    expected = tokenizer.load(saved(tmp_path / "plain", pair(EOT))).fingerprint
    named = {"mine.tokenizer.json": whole(EOT)["tokenizer.json"]}
    for i, files in enumerate([named, pair(EOT, prefix="aitextgen-")]):
        assert tokenizer.load(saved(tmp_path / str(i), files)).fingerprint == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (lambda: word_pieces() | options("BertJapaneseTokenizer"), "BertJapaneseTokenizer"),
        (lambda: t5() | options("XLMRobertaTokenizer"), "write a tokenizer.json"),
        (lambda: {"vocab.json": pair(EOT)["vocab.json"]}, "without its merges.txt"),
        (lambda: {"vocab.json": {}, "merges.txt": "#version: 0.2"}, "no tokens"),
        (lambda: pair(EOT) | {"merges.txt": ""}, "merges.txt is empty"),
        (lambda: {"vocab.txt": "a\nb\n"}, r"no line of it is \[UNK\]"),
        (lambda: {"vocab.txt": "version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        (lambda: pair(EOT) | {"added_tokens.json": "{"}, "added_tokens.json"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        tokenizer.load(saved(tmp_path, files()))


def test_stored_settings_have_a_checksum(tmp_path):
    files = tokenizer.load(saved(tmp_path / "model", word_pieces())).files()
    name = "gpt2_jax_tokenizer.json"
    files[name] = files[name].replace(b'"pad_id": 0', b'"pad_id": 1')
    with pytest.raises(UserError, match="checksum"):
        tokenizer.load(saved(tmp_path / "run", files))


@pytest.mark.slow
def test_any_value_in_the_settings_is_used_or_refused(tmp_path):
    draw = random.Random(0)
    values = [None, True, -1, 2**70, 1.5, "", "<s>", [], [[1]], {}, {"content": 1}, ["a", None]]
    keys = [*ROLES, "tokenizer_class", "added_tokens_decoder", "additional_special_tokens"]
    keys += ["chat_template", "model_max_length", "eos_token_id", "bos_token_id", "vocab_size"]
    names = ["tokenizer_config.json", "generation_config.json", "config.json", "added_tokens.json"]
    loaded = 0
    for i in range(100):
        odd = {name: {draw.choice(keys): draw.choice(values)} for name in draw.sample(names, 2)}
        try:
            ours = tokenizer.load(saved(tmp_path / str(i), pair(EOT) | odd))
        except UserError:
            continue
        loaded += 1
        assert all(0 <= i < ours.vocab_size for i in (*ours.end_ids, ours.start_id, ours.pad_id))
        again = tokenizer.load(saved(tmp_path / f"{i}b", ours.files()))
        assert (again.settings, again.fingerprint) == (ours.settings, ours.fingerprint)
    assert loaded > 30
