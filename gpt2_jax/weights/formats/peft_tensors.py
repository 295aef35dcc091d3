"""Checks the tensors of a peft adapter, and applies them to its base."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np

from gpt2_jax.errors import Damaged, UserError
from gpt2_jax.model.config import ModelConfig, tensor_shapes
from gpt2_jax.weights import lora, placement, state_dict
from gpt2_jax.weights.containers.stored import DTYPES, Stored
from gpt2_jax.weights.formats import huggingface_heads
from gpt2_jax.weights.formats.peft_config import MERGE_IT, AdapterConfig
from gpt2_jax.weights.source import ReadTensor, Source

PREFIX = "base_model.model."
DOWN, UP = ".lora_A.weight", ".lora_B.weight"  # [rank, in] and [out, rank]
ROWS = ".token_adapter.trainable_tokens_delta"  # despite the name, the rows themselves
_WRAPPERS = re.compile(
    r"\.(base_layer|token_adapter\.base_layer|modules_to_save(\.default)?)(?=\.)"
)

Tensors = Mapping[str, Stored]  # by the names of transformers' modules, without the body's


def named(where: str, stored: Tensors) -> dict[str, Stored]:
    found = {}
    for key, tensor in stored.items():
        if tensor.dtype not in DTYPES:
            raise UserError(f"In {tensor.file}, {key:.100} is stored as {tensor.dtype}. {MERGE_IT}")
        name = _WRAPPERS.sub("", key.removeprefix(PREFIX)).removeprefix(state_dict.BODY)
        if ".original_module." not in name:
            found[name] = tensor
    if not any(name.endswith(DOWN) for name in found):
        raise UserError(f"{where} holds no adapter of a matrix (lora_A). {MERGE_IT}")
    return found


def layout_of(shape: ModelConfig) -> state_dict.TensorNames:
    """Returns the names of this model's tensors in transformers, as a GPT-2 or a GPT-Neo."""
    is_neo = not (shape.qkv_bias or shape.scale_by_head)
    body = state_dict.neo_layout if is_neo else state_dict.gpt2_layout
    return huggingface_heads.layout(body, shape.head)


def applied(where: str, base: Source, tensors: Tensors, options: AdapterConfig) -> Source:
    """Returns the base with the adapters merged, and with the modules that were saved whole."""
    shape = _shape(base.shape, tensors, options)
    _check(where, base.name, shape, tensors, options)
    layout, grown = (
        layout_of(shape),
        placement.with_new_rows(base, base.shape.n_vocab, shape.n_vocab),
    )

    def changed(read: ReadTensor, name: str) -> np.ndarray:
        theirs, transposed = layout(name)
        if theirs[0] in tensors and len(theirs) == 1:
            tensor = tensors[theirs[0]].read().T if transposed else tensors[theirs[0]].read()
        elif name in ("wte", "lm_head"):
            tensor = read("wte" if base.shape.tied else name)[: shape.n_vocab]
        else:
            tensor = read(name)
        if name + ROWS in tensors:
            return lora.with_rows(tensor, np.array(options.rows[name]), tensors[name + ROWS].read())
        modules = [part.removesuffix(".weight") for part in theirs]
        if any(module + DOWN in tensors for module in modules):
            parts = zip(modules, np.split(tensor, len(modules), -1), strict=True)
            tensor = np.concatenate([merged(*part) for part in parts], -1, dtype=np.float32)
        return np.ascontiguousarray(tensor)

    def merged(module: str, matrix: np.ndarray) -> np.ndarray:
        if module + DOWN not in tensors:
            return matrix
        down, up = tensors[module + DOWN].read().T, tensors[module + UP].read().T
        return lora.plus_product(matrix, down, up, options.scale(len(up)))

    return dataclasses.replace(base, shape=shape, open=grown.mapped(changed).open)


def _shape(shape: ModelConfig, tensors: Tensors, options: AdapterConfig) -> ModelConfig:
    wte, lm_head = tensors.get(state_dict.EMBEDDING), tensors.get(state_dict.HEAD)
    rows = [table.dims[0] for table in (wte, lm_head) if table and len(table.dims) == 2]
    rows = rows or [shape.n_vocab, *(max(ids) + 1 for ids in options.rows.values())]
    if wte and lm_head:
        apart = not np.array_equal(wte.read(), lm_head.read())
    else:
        apart = bool(lm_head or (wte and options.copies_wte))
    for head, module in huggingface_heads.NAMES.items():
        if (weight := tensors.get(f"{module}.weight")) and len(weight.dims) == 2:
            shape = dataclasses.replace(shape, head=head, head_outputs=weight.dims[0], lookahead=0)
    shape = dataclasses.replace(shape, n_vocab=max(rows), tied=shape.tied and not apart)
    return huggingface_heads.as_held(shape)


def _check(
    where: str, base: str, shape: ModelConfig, tensors: Tensors, options: AdapterConfig
) -> None:
    """Each tensor must have its place, and each that belongs with it must be there."""
    layout = layout_of(shape)
    stored, head = state_dict.stored_shapes(shape, layout), huggingface_heads.NAMES.get(shape.head)
    allowed: dict[str, tuple[int, ...]] = {state_dict.HEAD: (shape.n_vocab, shape.n_embd)}
    needed: dict[str, tuple[int, ...]] = {
        table + ROWS: (len(ids), shape.n_embd) for table, ids in options.rows.items()
    }
    for name, dims in tensor_shapes(shape).items():
        theirs = layout(name).names
        if name.startswith("head/") and f"{head}.weight" in tensors:
            needed[theirs[0]] = stored[theirs[0]]
        if len(theirs) == 1:
            allowed[theirs[0]] = stored[theirs[0]]
        for module in (part.removesuffix(".weight") for part in theirs if name.endswith("/w")):
            if found := tensors.get(module + DOWN) or tensors.get(module + UP):
                rank = max(1, (found.dims or (1,))[0 if module + DOWN in tensors else -1])
                needed[module + DOWN] = (rank, dims[0])
                needed[module + UP] = (dims[1] // len(theirs), rank)
    if shape.tied:  # peft may store the one table's rows twice
        needed.pop("lm_head" + ROWS, None)
        allowed["lm_head" + ROWS] = needed.get("wte" + ROWS, ())
    if missing := sorted(needed.keys() - tensors.keys()):
        raise Damaged(f"{where} lacks the tensor {missing[0]:.100}. Use another copy.")
    for name, tensor in tensors.items():
        if (expected := needed.get(name) or allowed.get(name)) is None:
            raise UserError(
                f"{where} holds {name:.100}, which gpt2_jax does not compute on {base}. If that "
                f"is the wrong base, name the right one with --base. Or else: {MERGE_IT}"
            )
        if tensor.dims != expected:
            raise UserError(
                f"In {where}, {name} has the shape {list(tensor.dims)}, where {base} needs "
                f"{list(expected)}. Name the model that it was trained on with --base."
            )
    if any(max(ids) >= shape.n_vocab for ids in options.rows.values()):
        raise Damaged(f"{where} trains tokens that its embedding lacks. Use another copy.")
