"""Reads a peft adapter, from a folder or the Hub, merged into its base."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from gpt2_jax import tokenizer as tokenizer_lib
from gpt2_jax.errors import UserError
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.tokenizer import Tokenizer
from gpt2_jax.weights import checks, frozen, hub
from gpt2_jax.weights.containers import safetensors_file, torch_file
from gpt2_jax.weights.containers.stored import DTYPES
from gpt2_jax.weights.files import File
from gpt2_jax.weights.format import Format, Incomplete
from gpt2_jax.weights.formats import (
    huggingface,
    huggingface_heads,
    peft_config,
    peft_export,
    peft_tensors,
)
from gpt2_jax.weights.source import Resolve, Source
from gpt2_jax.weights.task import TaskRecord

_CONTAINERS = {peft_config.WEIGHTS: safetensors_file.index, "adapter_model.bin": torch_file.index}

_reading: list[str] = []  # adapters whose bases are being found, which may name each other


def find(folder: Path, resolve: Resolve, base: str = "") -> Source | None:
    """Returns the adapter in `folder`, or None. `base` replaces the base that the adapter names."""

    def fetch(*names: str) -> Path | None:
        return next((folder / name for name in names if (folder / name).is_file()), None)

    if not fetch(peft_config.FILE, *_CONTAINERS):
        return None
    return _read(str(folder), fetch, fetch, lambda: folder, resolve, base)


def read_hub(model: hub.Repository, resolve: Resolve, base: str = "") -> Source | None:
    """Returns the adapter, or None if it is none. A cached whole model needs no request."""
    is_whole = model.cached(huggingface.CONFIG) and not model.cached(peft_config.FILE)
    if (is_whole and not base) or not model.optional(peft_config.FILE):
        return None
    return _read(model.name, model.fetch, model.optional, model.tokenizer_folder, resolve, base)


def _read(
    name: str,
    fetch: huggingface.Fetch,
    optional: huggingface.Fetch,
    tokenizer_folder: Callable[[], Path | None],
    resolve: Resolve,
    base_name: str,
) -> Source:
    if not (config := fetch(peft_config.FILE)):
        raise Incomplete(f"{name} has no {peft_config.FILE}. Add the one that was saved with it.")
    options = peft_config.read(f"{name}/{peft_config.FILE}", File.at(config).read_json())
    if not (weights := fetch(*_CONTAINERS)):
        raise Incomplete(f"{name} has no weights: neither {' nor '.join(_CONTAINERS)}. Add one.")
    tensors = peft_tensors.named(str(weights), _CONTAINERS[weights.name](File.at(weights)))
    extras = File.at(path).read_json() if (path := optional(peft_config.EXTRAS)) else {}
    base = _base(name, base_name or options.base, extras.get("base"), resolve)
    if mark := extras.get("base_fingerprint"):
        base = frozen.checked(base, str(mark), name)
    base = _as_peft_sees(base, options.is_language)
    source = peft_tensors.applied(str(weights), base, tensors, options)

    @functools.cache
    def own_vocabulary() -> Path | None:
        folder = tokenizer_folder()
        return folder if folder and tokenizer_lib.present(folder) else None

    def tokenizer() -> Tokenizer:
        folder = own_vocabulary()
        found = tokenizer_lib.load(folder) if folder else base.tokenizer()
        return checks.checked_tokenizer(name, found, source.shape)

    model = dataclasses.replace(
        source,
        name=name,
        tokenizer=functools.cache(tokenizer),
        has_tokenizer=lambda: bool(own_vocabulary()) or base.has_tokenizer(),
        template=checks.checked_template(name, extras.get("template")) or base.template,
        inputs=(Path(base.name), *base.inputs),
        training=lambda: None,
        task=_task(name, source.shape, base, extras.get("task"), optional),
        unmerged=None,
    )
    if "start_token" in extras:
        model = model.as_exported(extras["start_token"])
    return huggingface_heads.unfolded(model) if extras.get("task") else model


def _base(adapter: str, name: str, called: object, resolve: Resolve) -> Source:
    """Finds the base `name`. `called` is its name without its place, if the adapter has that."""
    if not name or adapter in _reading:
        model = "the model it was trained on" + f", {called!r:.80}" * bool(called)
        raise UserError(f"{adapter} names no base to load. Find {model}, and {frozen.NAME_IT}.")
    _reading.append(adapter)
    try:
        return resolve(name)
    except UserError as error:
        raise frozen.missing(name, adapter, error) from error
    finally:
        _reading.remove(adapter)


def _as_peft_sees(base: Source, is_language: bool) -> Source:
    if is_language or not base.task:
        return dataclasses.replace(base, shape=base.shape.headless(), task=None)
    plain = dataclasses.replace(base.task, mean=0.0, scale=1.0)
    return dataclasses.replace(huggingface_heads.folded(base), task=plain)


def _task(
    name: str, shape: ModelConfig, base: Source, record: object, optional: huggingface.Fetch
) -> TaskRecord | None:
    """peft records no labels. Some people save the model's config beside the adapter."""
    task: TaskRecord | None
    if record:
        task = TaskRecord.from_record(record, name)
    elif not shape.head or (base.task and base.task.shaped(shape) == shape):
        return base.task
    else:
        config = File.at(path).read_json() if (path := optional(huggingface.CONFIG)) else {}
        own = {"architectures": [huggingface_heads.CLASSES["gpt2"][shape.head]]}
        config = {"num_labels": shape.head_outputs} | config | own
        task = huggingface_heads.read(f"{name}/{huggingface.CONFIG}", config)
    if not task or task.shaped(shape) != shape:
        raise UserError(f"The labels of {name} do not fit its head. Use another copy.")
    return task


FORMAT = Format("peft", find, rank=20, write=peft_export.write, dtypes=tuple(DTYPES))
