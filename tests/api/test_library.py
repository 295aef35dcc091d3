"""The interface for programs, and the page that describes it."""

import re

import jax
import numpy as np
import pyarrow as pa
import pytest

import gpt2_jax
from gpt2_jax.data.dataset import open_dataset
from tests import runs, support

pytestmark = pytest.mark.slow


@pytest.fixture
def model(small, one_device):
    return gpt2_jax.load(small.model)


def test_the_page_runs_and_its_loop_gives_the_trainer_s_losses(
    small, one_device, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "124M").symlink_to(small.model)  # a folder wins over a size of its name
    page, names = (support.ROOT / "docs/python.md").read_text("utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert [row["step"] for row in runs.rows(tmp_path / "runs/sums") if "right" in row] == [
        4,
        8,
        12,
    ]
    assert names["vectors"].shape == (200, 32) and names["losses"][-1] < names["losses"][0]
    saved = gpt2_jax.load("own").params
    jax.tree.map(np.testing.assert_array_equal, saved, names["params"])
    assert jax.tree.map(np.shape, names["fresh"]) == jax.tree.map(np.shape, saved)

    config = small.config(dropout=0, steps=10, save_every=0, schedule="cosine")
    gpt2_jax.finetune(config, "trainer")
    split, base = open_dataset(config.data, small.tokenizer).train, names["base"]
    rows = [split.sequence(i, True)[0] for step in range(1, 11) for i in split.drawn(step, 4, 0)]
    halves = np.array(rows, np.int32).reshape(20, 2, -1)
    _, losses = names["train"](base.module, base.params, config, halves, every=2)
    np.testing.assert_allclose(losses, runs.losses(tmp_path / "trainer"), atol=1e-4)
    assert losses[-1] < losses[0] - 0.5


def test_score_and_embed_equal_transformers_on_124m(one_device, optimized):
    torch, transformers = support.oracle("torch"), support.oracle("transformers")
    theirs = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    model, context = gpt2_jax.load("124M"), "He said:"
    texts = [" The capital of France is Paris.", " word" * 40, "🌍", " a"]
    expected = {"score": [], "last": [], "mean": []}
    with torch.no_grad():
        for ids in map(model.encode, texts):
            whole = torch.tensor([50256, *model.encode(context), *ids])
            logprobs = theirs(whole[None, :-1]).logits[0].log_softmax(-1)
            expected["score"].append(logprobs.gather(1, whole[1:, None])[-len(ids) :].sum().item())
            hidden = theirs.transformer(torch.tensor([ids])).last_hidden_state[0].numpy()
            expected["last"].append(hidden[-1])
            expected["mean"].append(hidden.mean(0))
    for some in (slice(None), slice(1)):
        found = {pooling: model.embed(texts[some], pooling) for pooling in ("last", "mean")}
        for name, values in (found | {"score": model.score(texts[some], context)}).items():
            print(name, np.abs(values - np.array(expected[name][some])).max())
            np.testing.assert_allclose(values, expected[name][some], atol=1e-3, rtol=0)


def test_a_score_is_the_sum_over_the_text_s_own_tokens(model):
    def plainly(ids, first):
        logprobs = np.asarray(jax.nn.log_softmax(model.logits(ids[:-1])))
        return logprobs[np.arange(len(ids) - 1), ids[1:]][first - 1 :].sum()

    long = runs.words(1)[:90]
    ids = [256, *model.encode(long)]
    expected = [
        plainly([256, *model.encode("the cat")], 4),
        0,
        plainly(ids[:65], 1) + plainly(ids[-65:], 65 - 26),  # two windows
        plainly([*ids, *model.encode("x")][-65:], 64),
    ]
    found = model.score(pa.array([" cat", "", long, "x"]), ["the", "a", "", long])
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert model.score([]).shape == (0,) and model.embed([]).shape == (0, 32)


def test_a_long_text_is_embedded_from_its_start_with_a_notice(model, capsys):
    long, cut, empty = model.embed(text for text in ["ab" * 50, "ab" * 32, ""])
    np.testing.assert_allclose(long, cut, atol=1e-6)
    assert "1 text(s) are over 64 tokens" in capsys.readouterr().err
    assert empty.dtype == np.float32 and empty.any()


def test_the_module_and_other_params(model):
    ids = model.encode("the cat")
    logits = model.module.apply({"params": model.params}, np.array([ids]))
    np.testing.assert_allclose(logits[0], model.logits(ids), atol=1e-5)
    params = jax.tree.map(np.array, model.params)
    params["ln_f"] = {name: 2 * x for name, x in params["ln_f"].items()}
    np.testing.assert_allclose(model.with_params(params).logits(ids), 2 * logits[0], atol=1e-5)
    for wrong, words in [
        (params | {"wpe": params["wpe"][:9]}, r"wpe in params is \(9, 32\)"),
        (params | {"ln_f": {}}, "lacks ln_f/b"),
        (params | {"wte": params["wte"].astype(int)}, "floating-point"),
    ]:
        with pytest.raises(gpt2_jax.UserError, match=words):
            model.with_params(wrong)
    model.params["wte"].delete()
    with pytest.raises(gpt2_jax.UserError, match="donated"):
        model.generate("a")


def test_generating_in_half_precision_leaves_the_stored_weights_alone(small, one_device, tmp_path):
    model = gpt2_jax.load(small.model, "bfloat16")
    model.generate("a", max_new_tokens=2)
    model.save(tmp_path / "out")
    np.testing.assert_equal(runs.tensors(tmp_path / "out"), runs.tensors(small.model))


def test_texts_as_a_list_a_frame_a_table_and_a_file_train_alike(small, one_device, tmp_path):
    texts = [runs.words(seed, 5) for seed in range(30)]
    (file := tmp_path / "texts.txt").write_text("\n".join(texts))
    kinds = [texts, support.oracle("pandas").DataFrame({"text": texts}), pa.table({"text": texts})]
    settings = {"corpus": "", "save_every": 0, "documents": "lines"}
    gpt2_jax.finetune(small.config(steps=4, **settings), tmp_path / "file", data=file)
    for number, (first, then) in enumerate(zip(kinds, kinds[1:] + kinds[:1], strict=True)):
        run = tmp_path / str(number)
        gpt2_jax.finetune(small.config(steps=2, **settings), run, data=first)
        gpt2_jax.finetune(small.config(steps=4, **settings), run, data=then)
        assert runs.losses(run) == runs.losses(tmp_path / "file")
