"""Hugging Face folders and Hub models."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpt2_jax import tokenizer as tokenizer_lib
from gpt2_jax.errors import Damaged, UserError, notice
from gpt2_jax.model.shape import Shape, tensor_shapes, weight_count
from gpt2_jax.storage import hub
from gpt2_jax.tokenizer import Tokenizer
from gpt2_jax.weights import checks, releases
from gpt2_jax.weights.files import COPY_AGAIN, File
from gpt2_jax.weights.formats import huggingface_config, safetensors_file
from gpt2_jax.weights.source import ReadTensor, Source

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")

_VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model", "tokenizer.model")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_BODY, _HEAD, _EMBEDDING = "transformer.", "lm_head.weight", "wte.weight"
_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")
_OTHER_HEADS = ("multiple_choice_head.", "v_head.")

# Takes file names, and returns the path of the first that the model has.
Fetch = Callable[..., Path | None]

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- gpt2
---

# GPT-2, {millions:,.1f}M weights

{shape.n_layer} layers of width {shape.n_embd:,} with {shape.n_head} heads, a context of \
{shape.n_ctx:,} tokens and a vocabulary of {shape.n_vocab:,}. Exported by gpt2_jax.

```python
from transformers import pipeline

generate = pipeline("text-generation", model="FOLDER_OR_HUB_ID")
print(generate("Once upon a time", max_new_tokens=40)[0]["generated_text"])
```

A language model repeats the errors and the biases of its training text, and can quote from it.
"""


def tensor_name(name: str) -> str:
    """`h3/mlp/c_fc/w` is `h.3.mlp.c_fc.weight`."""
    scope = re.sub(r"^h(\d)", r"h.\1", re.sub(r"/[wgb]$", "", name)).replace("/", ".")
    return scope + (".bias" if name.endswith("/b") else ".weight")


def read_folder(folder: Path) -> Source:
    def fetch(*names: str) -> Path | None:
        return next((folder / name for name in names if (folder / name).is_file()), None)

    source = _read(str(folder), fetch)
    if not fetch(WEIGHTS, INDEX):
        raise _no_weights(str(folder), fetch(*PICKLES) is not None)
    return source


def read_hub(name: str) -> Source:
    return _read(name, hub.Repository(name).fetch)


def read_release(size: str) -> Source:
    repository, shape = releases.repository(size), releases.SIZES[size][1]
    return Source(
        name=size,
        shape=shape,
        tokenizer=functools.cache(lambda: releases.tokenizer(size)),
        open=lambda: _open(repository.name, repository.fetch, shape),
    )


def write(source: Source, folder: Path) -> None:
    shape, tokenizer = source.shape, source.tokenizer()
    for name, content in tokenizer.huggingface_files().items():
        (folder / name).write_bytes(content)
    shapes = tensor_shapes(shape)
    ours = {_BODY + tensor_name(name): name for name in shapes}
    with source.open() as read:
        dtypes = safetensors_file.write(
            folder / WEIGHTS,
            {theirs: shapes[name] for theirs, name in ours.items()},
            lambda theirs: read(ours[theirs]),
        )
    # transformers casts every tensor to this dtype, and only float32 holds all of a mixture.
    dtype = dtypes.pop().name if len(dtypes) == 1 else "float32"
    config = huggingface_config.build(shape, tokenizer.eot_id, dtype, source.template)
    generation = {f"{role}_token_id": tokenizer.eot_id for role in ("bos", "eos", "pad")}
    for name, value in [(CONFIG, config), ("generation_config.json", generation)]:
        (folder / name).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
    card = _CARD.format(shape=shape, millions=weight_count(shape) / 1e6)
    (folder / "README.md").write_text(card, encoding="utf-8")


def _read(name: str, fetch: Fetch) -> Source:
    if not (path := fetch(CONFIG)):
        raise UserError(f"{name} has no {CONFIG}. Add the one that was saved with the weights.")
    config, where = File.at(path).read_json(), f"{name}/{CONFIG}"
    shape = huggingface_config.read_shape(where, config)
    eot_id = config.get("eos_token_id")
    return Source(
        name=name,
        shape=shape,
        tokenizer=functools.cache(lambda: _tokenizer(name, fetch, path.parent, eot_id, shape)),
        open=lambda: _open(name, fetch, shape),
        template=checks.checked_template(where, config.get(huggingface_config.TEMPLATE)),
        has_tokenizer=lambda: bool(fetch(*_VOCABULARIES)) or tokenizer_lib.present(path.parent),
    )


def _tokenizer(name: str, fetch: Fetch, folder: Path, eot_id: Any, shape: Shape) -> Tokenizer:
    # These come first, so a vocabulary in the cache shows that they have been asked for.
    for file in _TOKENIZER_SETTINGS:
        with contextlib.suppress(hub.Unavailable):
            fetch(file)
    if fetch(*_VOCABULARIES) == folder / "vocab.json" and not fetch("merges.txt"):
        raise UserError(f"{name} has vocab.json without its merges.txt. {COPY_AGAIN}")
    if not tokenizer_lib.present(folder):
        return releases.assumed_tokenizer(name, shape, "tokenizer.json")
    eot_id = eot_id[0] if isinstance(eot_id, list) and eot_id else eot_id
    return checks.checked_tokenizer(name, tokenizer_lib.load(folder, eot_id), shape)


@contextlib.contextmanager
def _open(name: str, fetch: Fetch, shape: Shape) -> Iterator[ReadTensor]:
    main, paths = _weight_files(name, fetch)
    with contextlib.ExitStack() as stack:
        files = {path: stack.enter_context(safetensors_file.open_file(path)) for path in paths}
        places = _places(files)

        def read(theirs: str) -> np.ndarray:
            path, key = places[theirs]
            with safetensors_file.errors_of(path):
                return files[path].get_tensor(key)

        found = {theirs: _dims(path, files[path], key) for theirs, (path, key) in places.items()}
        has_head = found.pop(_HEAD, None) is not None
        expected = {tensor_name(name): dims for name, dims in tensor_shapes(shape).items()}
        checks.check_tensors(str(main), found, expected, f"its {CONFIG}")
        if has_head and not np.array_equal(read(_HEAD), read(_EMBEDDING)):
            raise UserError(
                f"In {main}, {_HEAD} differs from {_EMBEDDING}. gpt2_jax computes only GPT-2's "
                "tied embedding. Use transformers for this model."
            )
        yield lambda name: read(tensor_name(name))


def _weight_files(name: str, fetch: Fetch) -> tuple[Path, list[Path]]:
    """The file that stands for the weights, and those that hold them."""
    if not (main := fetch(WEIGHTS, INDEX)):
        raise _no_weights(name, pickled=False)
    if main.name == WEIGHTS:
        return main, [main]
    shards = File.at(main).read_json().get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(shard, str) and re.fullmatch(r"[\w .-]{1,200}\.safetensors", shard)
        for shard in shards.values()
    ):
        raise Damaged(f"{main} has no weight_map of safetensors files beside it. {COPY_AGAIN}")
    paths = []
    for shard in sorted(set(shards.values())):
        if not (path := fetch(shard)):
            raise Damaged(f"The shard {shard}, which {main} lists, is missing. {COPY_AGAIN}")
        paths.append(path)
    return main, paths


def _places(files: dict[Path, Any]) -> dict[str, tuple[Path, str]]:
    """The file and the key of each weight, by its name without the prefix."""
    places: dict[str, tuple[Path, str]] = {}
    for path, file in files.items():
        for key in file.keys():  # noqa: SIM118, it is not a dict
            name = key.removeprefix(_BODY)
            if name in places:
                raise Damaged(f"{path} holds {name} a second time. Save the model again.")
            places[name] = (path, key)
    if heads := sorted({name.split(".")[0] for name in places if name.startswith(_OTHER_HEADS)}):
        notice(f"Leaving out {' and '.join(heads)}: only the language model is used.")
    if _EMBEDDING not in places and _HEAD in places:  # safetensors keeps one name of a tied pair
        places[_EMBEDDING] = places.pop(_HEAD)
    return {
        name: place
        for name, place in places.items()
        if not (name.startswith(_OTHER_HEADS) or _MASK.fullmatch(name))
    }


def _dims(path: Path, file: Any, key: str) -> tuple[int, ...]:
    tensor = file.get_slice(key)
    if tensor.get_dtype() not in safetensors_file.DTYPES:
        raise UserError(
            f"In {path}, {key} is stored as {tensor.get_dtype()}. Save the model in float32, "
            "float16 or bfloat16."
        )
    return tuple(tensor.get_shape())


def _no_weights(name: str, pickled: bool) -> UserError:
    cause = "has its weights only as a pickle" if pickled else f"has no {WEIGHTS}"
    return UserError(
        f"{name} {cause}. A pickle (pytorch_model.bin) can run code, so it is never opened here. "
        "If you have one that you trust, turn it into safetensors with transformers and torch, "
        "then name the folder `converted`:\n"
        '  python -c "import sys, transformers as t; [c.from_pretrained(sys.argv[1])'
        ".save_pretrained('converted') for c in (t.GPT2LMHeadModel, t.AutoTokenizer)]\" "
        f'"{name}"'
    )
