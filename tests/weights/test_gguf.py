"""Against the gguf library. tools/checks/gguf.py asks llama.cpp itself."""

import dataclasses

import gguf
import numpy as np
import pytest

from gpt2_jax.weights.export import export
from tests.support import oracle
from tests.weights.models import (
    SHAPE,
    TEMPLATE,
    assert_identical,
    assert_refused,
    random_tensors,
    small_tokenizer,
    source_of,
)

WIDE = dataclasses.replace(SHAPE, n_layer=2, n_embd=32, n_vocab=262, n_inner=48, epsilon=1e-3)


def written(folder, dtype, shape=WIDE):
    tokenizer = small_tokenizer().with_added(["<é>"])
    export(source_of(random_tensors(shape), shape, tokenizer, TEMPLATE), folder, "gguf", dtype)
    return gguf.GGUFReader(folder / "model.gguf")


@pytest.mark.slow
def test_each_tensor_has_the_name_and_layout_that_llama_cpp_gives_it(tmp_path):
    shape = dataclasses.replace(WIDE, tied=False)
    found = {tensor.name: tensor.data for tensor in written(tmp_path / "gguf", None, shape).tensors}
    export(source_of(random_tensors(shape), shape), tmp_path / "hf", "huggingface")
    network = oracle("transformers").AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, shape.n_layer)
    expected = {
        names.get_name(name, (".weight", ".bias")): tensor.numpy().T
        if ".c_" in name
        else tensor.numpy()
        for name, tensor in network.state_dict().items()
    }
    assert_identical(found, expected)


@pytest.mark.parametrize(
    ("dtype", "kind", "error"), [("float16", "F16", 1e-3), ("q8_0", "Q8_0", 6e-3)]
)
def test_only_the_matrices_are_rounded(tmp_path, dtype, kind, error):
    exact = {tensor.name: tensor.data for tensor in written(tmp_path / "exact", None).tensors}
    for tensor in written(tmp_path / "rounded", dtype).tensors:
        name = tensor.name
        is_exact = exact[name].ndim == 1 or name == "position_embd.weight"
        # A row of 48 is no whole number of q8_0's blocks.
        is_half = "ffn_down" in name or "token_embd" in name
        assert tensor.tensor_type.name == ("F32" if is_exact else "F16" if is_half else kind)
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_allclose(values, exact[name], atol=0 if is_exact else error)


def test_the_header_describes_the_model_and_every_row_of_the_embedding(tmp_path):
    fields = {name: field.contents() for name, field in written(tmp_path, "q8_0").fields.items()}
    assert fields["general.architecture"] == "gpt2"
    keys = ["block_count", "context_length", "embedding_length", "feed_forward_length"]
    keys += ["attention.head_count", "attention.layer_norm_epsilon"]
    assert [fields[f"gpt2.{key}"] for key in keys] == pytest.approx([2, 16, 32, 48, 2, 1e-3])
    tokens, kinds = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    assert [(tokens[i], gguf.TokenType(kinds[i]).name) for i in range(257, len(tokens))] == [
        ("the", "NORMAL"),
        ("<|endoftext|>", "CONTROL"),
        ("<é>", "USER_DEFINED"),
        ("[PAD260]", "UNUSED"),
        ("[PAD261]", "UNUSED"),
    ]
    assert fields["tokenizer.ggml.merges"] == ["t h", "th e"]
    assert (fields["tokenizer.ggml.pre"], fields["tokenizer.ggml.eos_token_id"]) == ("gpt-2", 258)
    assert "Q: " in fields["tokenizer.chat_template"]
    assert_refused(tmp_path, "GGUF is written here and not read")
