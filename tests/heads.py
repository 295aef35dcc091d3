"""Tiny models with a random head."""

import dataclasses

from gpt2_jax.weights.export import export
from tests import runs, tiny
from tests.weights.models import small_tokenizer, source_of

SHAPE = dataclasses.replace(runs.SHAPE, n_vocab=259)


def source(task, shape=SHAPE):
    shape = task.shaped(shape)
    return dataclasses.replace(source_of(tiny.tensors(shape), shape, small_tokenizer()), task=task)


def saved(folder, task, shape=SHAPE):
    export(source(task, shape), folder, "orbax" if task.lookahead else "huggingface")
    return folder
