"""Gives a Source new or trained adapters, and merges them into its weights."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from gpt2_jax.model import tensors
from gpt2_jax.model.config import EMBEDDINGS, ModelConfig, is_adapter, split_name, tensor_shapes
from gpt2_jax.weights.source import ReadTensor, Source


def without_adapters(shape: ModelConfig) -> ModelConfig:
    return dataclasses.replace(shape, lora_rank=0, lora_alpha=0.0, lora_targets=())


def with_new_adapters(source: Source, shape: ModelConfig, seed: int) -> Source:
    """Returns the model with the adapters that `shape` names, which change no result yet."""
    shapes = tensor_shapes(shape)

    def first(read: ReadTensor, name: str) -> np.ndarray:
        if not is_adapter(name):
            return read(name)
        return tensors.initializer(name, shapes[name], shape).on_host(name, shapes[name], seed)

    return dataclasses.replace(source.mapped(first), shape=shape)


def with_trained(source: Source, trained: Mapping[str, np.ndarray], first_row: int) -> Source:
    """Returns the model with a checkpoint's tensors, `trained`: whole stacks, and the embeddings'
    rows from `first_row` on.
    """

    def newest(read: ReadTensor, name: str) -> np.ndarray:
        stack, layer = split_name(name)
        if stack not in trained:
            return read(name)
        if name in EMBEDDINGS:
            return with_rows(read(name), first_row + np.arange(len(trained[name])), trained[name])
        return trained[stack] if layer is None else trained[stack][layer]

    return source.mapped(newest)


def with_rows(table: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns a copy of the embedding in which the rows `ids` are `rows`."""
    table = table.astype(table.dtype if table.dtype == rows.dtype else np.float32)
    table[ids] = rows
    return table


def merged(source: Source) -> Source:
    """Returns the same model with each adapter added into its matrix, which is then float32."""
    shape = source.shape
    if not shape.lora_rank:
        return source

    def summed(read: ReadTensor, name: str) -> np.ndarray:
        scope, _, leaf = name.rpartition("/")
        if leaf != "w" or scope.partition("/")[2] not in shape.lora_targets:
            return read(name)
        down, up = read(f"{scope}/lora_a"), read(f"{scope}/lora_b")
        return plus_product(read(name), down, up, shape.lora_alpha / shape.lora_rank)

    return dataclasses.replace(
        source.mapped(summed), shape=without_adapters(shape), base=None, unmerged=source
    )


def plus_product(matrix: np.ndarray, down: np.ndarray, up: np.ndarray, scale: float) -> np.ndarray:
    """Returns `matrix + scale * down @ up`, with the same bits on every machine.

    A merged model has a fingerprint too. So the factors are rounded to so few binary places that
    float64 holds their product exactly, in whichever order a library sums it.
    """
    places = (53 - len(up).bit_length()) // 2

    def rounded(factor: np.ndarray) -> np.ndarray:
        wide = factor.astype(np.float64)
        unit = 2.0 ** (int(np.frexp(np.abs(wide).max())[1]) - places)
        return np.rint(wide / unit) * unit

    total = rounded(down) @ rounded(up)
    total *= scale
    total += matrix.astype(np.float32, copy=False)
    return total.astype(np.float32)
