"""Each variant and each kind of file, as transformers or PyTorch writes it, there and back."""

import collections
import json

import flax.serialization
import flax.traverse_util
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax.errors import UserError
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.weights import releases
from gpt2_jax.weights.export import export
from gpt2_jax.weights.formats import huggingface_config
from gpt2_jax.weights.resolve import resolve
from tests import runs
from tests.support import oracle
from tests.weights.models import assert_identical, assert_refused, edit_json

IDS = np.random.default_rng(0).integers(257, size=(2, 24))
SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32, "vocab_size": 257}
SIZES |= {"max_position_embeddings": 64, "bos_token_id": 256, "eos_token_id": 256}
NEO = {"model_type": "gpt_neo", "attention_types": [[["global", "local"], 1]], "window_size": 5}
VARIANTS = {
    "gelu": {"activation_function": "gelu"},
    "relu": {"activation_function": "relu"},
    "n_inner": {"n_inner": 40},
    "epsilon": {"layer_norm_epsilon": 1e-2},
    "unscaled": {"scale_attn_weights": False},
    "by_layer": {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
    "untied": {"tie_word_embeddings": False},
    "neo": NEO,
    "neo_untied": NEO | {"tie_word_embeddings": False, "intermediate_size": 40},
}


def random_network(model_type="gpt2", **options):
    torch, transformers = oracle("torch"), oracle("transformers")
    sizes = SIZES | ({"num_layers": 2} if model_type == "gpt_neo" else {})
    config = transformers.AutoConfig.for_model(model_type, **sizes | options)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for name, weight in network.named_parameters():
        weight.data.normal_(float("ln_" in name and name.endswith("weight")), 0.2)
    return network


def logits_of(network):
    return network(oracle("torch").tensor(IDS)).logits.detach().numpy()


def weights_of(network):
    return {name: tensor.numpy() for name, tensor in network.state_dict().items()}


def in_transformers(folder):
    loader = oracle("transformers").AutoModelForCausalLM
    network, report = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return network


def assert_same_logits(model, network):
    ours = np.stack([model.logits(row) for row in IDS])
    np.testing.assert_allclose(ours, logits_of(network), atol=1e-4, rtol=0)


def assert_there_and_back(source, network, scratch):
    model = gpt2_jax.load(source, compute="float32")
    assert_same_logits(model, network)
    model.save(scratch / "back")
    back = in_transformers(scratch / "back")
    assert_identical(weights_of(back), weights_of(network))
    np.testing.assert_allclose(logits_of(back), logits_of(network), atol=1e-5, rtol=0)


def assert_trains(source, small, scratch):
    changes = {"source": str(source), "dropout": 0.0, "save_every": 8, "learning_rate": 0.02}
    tuned = small.finetune(scratch / "run", **changes)
    losses = runs.losses(scratch / "run")
    assert losses[-1] < 0.8 * losses[0]
    export(resolve(scratch / "run"), scratch / "tuned", "huggingface")
    assert_same_logits(tuned, in_transformers(scratch / "tuned"))


@pytest.fixture
def folder(tmp_path, one_device):
    (tmp_path / "model").mkdir()
    runs.byte_tokenizer(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant(folder, tmp_path, variant):
    network = random_network(**VARIANTS[variant])
    network.save_pretrained(folder)
    assert_there_and_back(folder, network, tmp_path)


@pytest.mark.slow
def test_the_variants_train(folder, small, tmp_path):
    """All at once, since each shape is compiled anew. GPT-Neo trains below."""
    options = [VARIANTS[name] for name in VARIANTS if not name.startswith("neo")]
    random_network(**collections.ChainMap(*options)).save_pretrained(folder)
    assert_trains(folder, small, tmp_path)


def save_zipped(network, folder):
    oracle("torch").save(network.state_dict(), folder / "pytorch_model.bin")


def save_legacy(network, folder):
    """As old versions did: with the masks, and pytorch-pretrained-bert's name for the head."""
    torch, state = oracle("torch"), network.state_dict()
    state["lm_head.decoder.weight"] = state.pop("lm_head.weight")
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 64, 64, dtype=torch.uint8).tril()
    state["transformer.h.0.attn.masked_bias"] = torch.tensor(-1e4)
    torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)


def save_sharded(network, folder):
    state = network.state_dict()
    shards = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(state)}
    for shard in set(shards.values()):
        oracle("torch").save({k: v for k, v in state.items() if shards[k] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))


def save_flax(network, folder):
    """transformers no longer has Flax models. Their kernels were PyTorch's transposed."""
    flat = {}
    for name, weight in network.named_parameters():
        *scope, leaf = name.split(".")
        if leaf == "weight":
            leaf = {"wt": "embedding", "wp": "embedding", "ln": "scale"}.get(
                scope[-1][:2], "kernel"
            )
        flat[*scope, leaf] = (weight.T if leaf == "kernel" else weight).detach().numpy()
    tree = flax.traverse_util.unflatten_dict(flat)
    (folder / "flax_model.msgpack").write_bytes(flax.serialization.msgpack_serialize(tree))


def save_aitextgen(network, folder):
    save_zipped(network, folder)
    edit_json(folder / "config.json", line_by_line=False)
    (folder / "vocab.json").rename(folder / "aitextgen-vocab.json")
    (folder / "merges.txt").rename(folder / "aitextgen-merges.txt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "options"),
    [(save, {}) for save in (save_zipped, save_legacy, save_sharded, save_flax, save_aitextgen)]
    + [(save_zipped, NEO), (save_flax, NEO)],
)
def test_a_kind_of_file(folder, small, tmp_path, save, options):
    network = random_network(**options)
    network.config.save_pretrained(folder)
    save(network, folder)
    assert_there_and_back(folder, network, tmp_path)
    assert_trains(folder, small, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("bias", [True, False])
def test_a_checkpoint_of_nanogpt(folder, small, tmp_path, bias):
    torch, network, state = oracle("torch"), random_network(**VARIANTS["gelu"]), {}
    for name, tensor in network.state_dict().items():
        if name.endswith(".bias") and not bias:
            tensor.zero_()
        else:
            linear = ".c_" in name and name.endswith(".weight")
            state[f"_orig_mod.{name}"] = tensor.T.contiguous() if linear else tensor
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad, optimizer = torch.ones(2), torch.optim.AdamW([weight])
    optimizer.step()
    arguments = {"n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 64, "vocab_size": 257}
    saved = {"model": state, "model_args": arguments | {"bias": bias, "dropout": 0.0}}
    saved |= {"optimizer": optimizer.state_dict(), "best_val_loss": torch.tensor(1.5)}
    torch.save(saved | {"iter_num": 9, "config": {"dataset": "poems"}}, folder / "ckpt.pt")
    assert resolve(folder / "ckpt.pt").shape == resolve(folder).shape
    assert_there_and_back(folder, network, tmp_path)
    assert_trains(folder, small, tmp_path)
    torch.save(state, folder / "ckpt.pt")
    assert_refused(folder, "not a checkpoint of nanoGPT", "pytorch_model.bin")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neo"])
def test_what_a_config_leaves_out_is_transformers_default(model_type):
    whole = oracle("transformers").AutoConfig.for_model(model_type).to_dict()
    bare = huggingface_config.read("config.json", {"model_type": model_type})
    assert bare == huggingface_config.read("config.json", whole)
    assert bare[1] == releases.shape("124M" if model_type == "gpt2" else "neo-1.3b")


def test_the_usual_inner_width_is_no_variant():
    assert huggingface_config.read("config.json", {"n_inner": 3072})[1] == ModelConfig(12, 12, 768)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_types", [[["global", "local"], 10**15]]),
        ("attention_types", [[[], 10**30]]),
        ("attention_types", [[["global", "sparse"], 12]]),
        ("attention_types", "local"),
        ("attention_layers", ["local"]),
        ("window_size", 0),
    ],
)
def test_a_neo_config_that_makes_no_sense(key, value):
    with pytest.raises(UserError, match=key):
        huggingface_config.read("config.json", {"model_type": "gpt_neo", key: value})
