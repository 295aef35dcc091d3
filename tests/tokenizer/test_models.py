"""Models that transformers saved, through the public interface and back."""

import pytest

import gpt2_jax
from gpt2_jax.weights.export import export
from gpt2_jax.weights.resolve import resolve
from tests import tiny
from tests.data.helpers import json_lines, write
from tests.support import oracle
from tests.tokenizer.folders import KINDS, saved
from tests.tokenizer.test_chat import DIALOGPT

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_new_tokens": 12}
CONTINUATION = GREEDY | {"include_prompt": False}
ANSWERS = {"a cat": "yes", "the birds": "the cat sits"}


def their_model(folder, kind, files=None, **generation):
    """A random model of one shape for every kind, so that its programs are compiled once."""
    torch, transformers = oracle("torch"), oracle("transformers")
    saved(folder, KINDS[kind]() | (files or {}))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 64, "vocab_size": 384}
    config = transformers.GPT2Config(
        **sizes, initializer_range=0.2, tokenizer_class=type(theirs).__name__
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    return model, theirs


def continued(model, theirs, ids=None):
    """We never draw a row of the embedding that has no token."""
    unused = list(range(len(theirs), model.config.vocab_size))
    start = {} if ids is None else {"inputs": oracle("torch").tensor([ids])}
    output = model.generate(**start, do_sample=False, max_new_tokens=12, suppress_tokens=unused)[
        0
    ].tolist()
    return output[1 if ids is None else len(ids) :]


def test_a_sample_starts_and_ends_where_transformers_does(tmp_path):
    model, theirs = their_model(tmp_path, "pair, named inside", bos_token_id=0, eos_token_id=1)
    endless = continued(model, theirs)
    end = next(i for i in endless[3:] if i not in endless[:3])
    model.generation_config.eos_token_id = [1, end]
    model.generation_config.save_pretrained(tmp_path)
    *expected, last = continued(model, theirs)
    assert last == end and 3 <= len(expected) < 11
    text = theirs.decode(expected, skip_special_tokens=True).rstrip("\ufffd")
    assert gpt2_jax.load(tmp_path).generate("", **CONTINUATION) == [text]


def test_a_prompt_begins_with_the_prefix(tmp_path):
    model, theirs = their_model(tmp_path, "pair, start token", eos_token_id=0)
    ids = theirs.encode("the cat")
    expected = continued(model, theirs, ids)
    assert ids[0] == 1 and expected != continued(model, theirs, ids[1:])
    text = theirs.decode(expected, skip_special_tokens=True).rstrip("\ufffd")
    assert gpt2_jax.load(tmp_path).generate("the cat", **CONTINUATION) == [text]


@pytest.mark.parametrize("format", ["openai", "huggingface", "orbax"])
def test_every_export_keeps_what_the_tokenizer_knows(tmp_path, format):
    files = {"chat_template.jinja": DIALOGPT}
    their_model(tmp_path / "base", "pair, start token", files, eos_token_id=[0, 9], min_length=2)
    source = resolve(tmp_path / "base")
    export(source, tmp_path / "export", format)
    known, kept = source.tokenizer(), resolve(tmp_path / "export").tokenizer()
    assert (kept.end_ids, kept.prefix, kept.settings.generation) == (
        (0, 9),
        (1,),
        {"min_length": 2},
    )
    assert (kept.settings, kept.fingerprint) == (known.settings, known.fingerprint)


def test_a_model_chats_by_its_own_template(tmp_path):
    files = {"chat_template.jinja": DIALOGPT}
    model, theirs = their_model(tmp_path, "pair", files, eos_token_id=0)
    talk = [{"role": "user", "content": "Tea?"}]
    expected = continued(model, theirs, theirs.apply_chat_template(talk, return_dict=False))
    text = theirs.decode(expected, skip_special_tokens=True).rstrip("\ufffd").strip()
    assert text and gpt2_jax.load(tmp_path).reply(["Tea?"], **GREEDY) == text


@pytest.mark.parametrize(("kind", "format"), [("pair", 1), ("word pieces", 2)])
def test_after_tuning_on_dialogue_pipeline_gives_our_reply_and_stops(tmp_path, kind, format):
    their_model(tmp_path / "base", kind, **({"num_beams": 1, "top_k": 50} if format == 2 else {}))
    talks = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in ANSWERS.items()
    ]
    data = write(tmp_path / "chats.jsonl", json_lines({"messages": talk} for talk in talks * 8))
    settings = {
        "model.source": str(tmp_path / "base"),
        "data.train": str(data),
        "data.seq_len": 32,
        "data.validation_fraction": 0.0,
        "train.steps": 60,
        "train.batch_size": 4,
        "train.eval_every": 0,
        "train.sample_every": 0,
        "optimizer.name": "adamw",
        "optimizer.learning_rate": 1e-2,
        "optimizer.warmup_steps": 2,
        "precision.compute": "float32",
    }
    gpt2_jax.finetune(tiny.fixed_config("124m", settings), tmp_path / "run")
    ours = gpt2_jax.load(tmp_path / "run")
    known = resolve(tmp_path / "base").tokenizer()
    assert known.format == format
    for name in ("orbax", "huggingface"):
        ours.save(tmp_path / name, format=name)
        assert resolve(tmp_path / name).tokenizer().settings == known.settings
    pipeline = oracle("transformers").pipeline("text-generation", str(tmp_path / "huggingface"))
    assert pipeline.tokenizer.model_max_length == 64
    for asked, answer in talks:
        assert ours.reply([asked["content"]], **GREEDY) == answer["content"]
        (result,) = pipeline([asked], do_sample=False, max_new_tokens=20)
        assert result["generated_text"][-1]["content"].strip() == answer["content"]
        (result,) = pipeline([asked], do_sample=False, max_new_tokens=20, return_tensors=True)
        whole = pipeline.tokenizer.apply_chat_template([asked, answer], return_dict=False)
        assert result["generated_token_ids"] == whole
