"""Gives a run's model the LoRA adapters that the config's `lora` keys ask for."""

import dataclasses
import functools
import os

from gpt2_jax.checkpoint.records import Record
from gpt2_jax.config.keys import Config
from gpt2_jax.errors import UserError
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.weights import frozen, lora
from gpt2_jax.weights.formats import native
from gpt2_jax.weights.resolve import resolve
from gpt2_jax.weights.source import Source


def shaped(shape: ModelConfig, config: Config) -> ModelConfig:
    """Returns `shape` with the adapters that `config` asks for, and no others."""
    settings = config.lora
    if not settings.rank:
        return lora.without_adapters(shape)
    if not config.model.source:
        raise UserError(
            "lora.rank adapts a trained model, and none is named. Give --model, or leave "
            "lora.rank at 0 to train from scratch."
        )
    if config.train.embeddings:
        raise UserError(
            "With lora.rank the embeddings stay frozen, but for the rows of model.added_tokens. "
            "Leave train.embeddings unset, or set lora.rank=0."
        )
    return dataclasses.replace(
        shape,
        lora_rank=settings.rank,
        lora_alpha=float(2 * settings.rank if settings.alpha is None else settings.alpha),
        lora_targets=tuple(sorted({target.replace(".", "/") for target in settings.targets})),
    )


def starting_model(config: Config) -> Source:
    """Returns the model that `model.source` names.

    If adapters are to be trained, it is marked as their base.
    """
    model = config.model
    found = resolve(model.source, model.tokenizer, model.base)
    if not config.lora.rank:
        return found
    return frozen.as_base(found, native.checkpoint_of(found) or found.name, model.base)


def added(source: Source, config: Config) -> Source:
    """Returns the model with new adapters, if the config asks for any."""
    shape = shaped(source.shape, config)
    return lora.with_new_adapters(source, shape, config.train.seed) if shape.lora_rank else source


def resumed(source: Source, config: Config, record: Record) -> Source:
    """Returns a resumed run's model, with its base if it has adapters.

    `source` has the run's shape and tokenizer.
    """
    if (asked := shaped(source.shape, config)) != source.shape:
        raise UserError(
            f"{source.name} is a run with {describe(source.shape)}, and cannot go on with "
            f"{describe(asked)}. Give a new --workdir; --model={source.name} starts from this one."
        )
    if not source.shape.lora_rank:
        return source
    base, model = frozen.recorded(record, source.name), config.model
    came_along = frozen.is_gone(base.place) and os.path.exists(model.source)  # a relative path
    if came_along or model.source != record["asked"]["model.source"]:
        base = frozen.renamed(base, model.source)
    base = frozen.moved(base, model.base)
    frozen.found(base, source.name, resolve)
    opened = functools.partial(
        frozen.opened, base, source.name, source.tokenizer().vocab_size, resolve
    )
    return added(dataclasses.replace(source, open=opened, base=base), config)


def describe(shape: ModelConfig) -> str:
    """Returns a model's adapters in words."""
    if not shape.lora_rank:
        return "no adapters (lora.rank=0)"
    targets = ", ".join(shape.lora_targets).replace("/", ".")
    return f"adapters of rank {shape.lora_rank} and alpha {shape.lora_alpha:g} on {targets}"
