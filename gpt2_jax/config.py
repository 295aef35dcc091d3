"""The config keys: their defaults, their allowed values, and the presets."""

import contextlib
import difflib
import math
import numbers
import os
import reprlib
import runpy
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from gpt2_jax.errors import UserError

COMPUTE_TYPES = ("auto", "float32", "bfloat16", "float16")
TASK_KINDS = ("language", "classify", "multilabel", "regress", "tag", "choose", "prefer")
LORA_TARGETS = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


class Key(NamedTuple):
    kind: type
    default: Any
    choices: tuple[str, ...] = ()
    least: float = 0
    below: float = 2**31


# docs/configuration.md says what each key means.
KEYS = {
    "model.source": Key(str, ""),
    "model.base": Key(str, ""),
    "model.n_layer": Key(int, 12, least=1, below=1025),
    "model.n_head": Key(int, 12, least=1),
    "model.n_embd": Key(int, 768, least=1, below=2**15),
    "model.n_ctx": Key(int, 1024, least=2, below=2**15 + 1),
    "model.tokenizer": Key(str, ""),
    "model.vocab_size": Key(int, 16000, least=1, below=2**20 + 1),
    "model.added_tokens": Key(tuple, ()),
    "model.dropout": Key(float, 0.0, below=1),
    "model.attention": Key(str, "auto", ("auto", "xla")),
    "data.train": Key(str, ""),
    "data.weights": Key(tuple, ()),
    "data.validation": Key(str, ""),
    "data.validation_fraction": Key(float, None, below=1),
    "data.seq_len": Key(int, None, least=1),
    "data.encoding": Key(str, "utf-8"),
    "data.cache_dir": Key(str, ""),
    "data.documents": Key(str, "file", ("file", "lines", "paragraphs")),
    "data.column": Key(str, ""),
    "data.prompt_column": Key(str, ""),
    "data.columns": Key(str, ""),
    "data.template": Key(str, ""),
    "data.encoding_errors": Key(str, "strict", ("strict", "replace")),
    "data.skip_bad_rows": Key(bool, False),
    "data.token_dtype": Key(str, ""),
    "data.examples": Key(bool, None),
    "data.holdout": Key(str, None, ("end", "random")),
    "data.packing": Key(bool, True),
    "data.label_column": Key(str, "label"),
    "task.kind": Key(str, "language", TASK_KINDS),
    "task.lm_weight": Key(float, 0.0, below=1000),
    "task.class_weights": Key(str, "none", ("none", "balanced")),
    "task.lookahead": Key(bool, True),
    "task.beta": Key(float, 0.1, below=1000),
    "lora.rank": Key(int, 0, below=1025),
    "lora.alpha": Key(float, None),
    "lora.targets": Key(tuple, LORA_TARGETS, LORA_TARGETS),
    "train.steps": Key(int, 0),
    "train.epochs": Key(float, None),
    "train.batch_size": Key(int, None, least=1, below=2**16 + 1),
    "train.micro_batch_size": Key(int, 0, below=2**16 + 1),
    "train.seed": Key(int, 0, below=2**32),
    "train.save_every": Key(int, None),
    "train.save_minutes": Key(float, 15.0),
    "train.keep_checkpoints": Key(int, None, least=1),
    "train.eval_every": Key(int, None),
    "train.eval_sequences": Key(int, None, least=1),
    "train.sample_every": Key(int, None),
    "train.sample_prompt": Key(str, ""),
    "train.sample_tokens": Key(int, None, least=1),
    "train.max_hours": Key(float, 0.0),
    "train.backup_dir": Key(str, ""),
    "train.top_layers": Key(int, 0),
    "train.embeddings": Key(bool, None),
    "train.watchdog_minutes": Key(float, 5.0),
    "train.patience": Key(int, 0),
    "train.profile": Key(bool, False),
    "optimizer.name": Key(str, None, ("adafactor", "sm3", "adamw", "sgd", "muon")),
    "optimizer.learning_rate": Key(float, None, below=1e38),
    "optimizer.schedule": Key(str, None, ("constant", "cosine", "linear")),
    "optimizer.warmup_steps": Key(int, None),
    "optimizer.decay_steps": Key(int, 0),
    "optimizer.weight_decay": Key(float, 0.0),
    "optimizer.momentum": Key(float, None, below=1),
    "optimizer.beta2": Key(float, None),
    "optimizer.epsilon": Key(float, None),
    "optimizer.clip_norm": Key(float, 0.0),
    "memory.step": Key(str, None, ("standard", "layerwise")),
    "memory.remat": Key(str, "auto", ("auto", "full", "matmuls", "none")),
    "memory.keep_every": Key(int, 0),
    "precision.weights": Key(str, None, ("float32", "bfloat16")),
    "precision.compute": Key(str, "auto", COMPUTE_TYPES),
    "mesh.data": Key(int, None, least=-1),
    "mesh.fsdp": Key(int, None, least=-1),
    "mesh.tensor": Key(int, None, least=-1),
}
# These are None by default, and are then chosen from the data and the device: see planning/auto.py.
# A run that resumes takes them from its record.
AUTOMATIC = (
    "data.validation_fraction",
    "data.holdout",
    "data.seq_len",
    "data.examples",
    "train.epochs",
    "train.batch_size",
    "train.save_every",
    "train.keep_checkpoints",
    "train.eval_every",
    "train.eval_sequences",
    "train.sample_every",
    "train.sample_tokens",
    "optimizer.name",
    "optimizer.schedule",
    "optimizer.warmup_steps",
    "memory.step",
    "precision.weights",
    "mesh.data",
    "mesh.fsdp",
    "mesh.tensor",
)
_PATHS = (
    "model.source",
    "model.base",
    "model.tokenizer",
    "data.train",
    "data.validation",
    "data.cache_dir",
    "train.backup_dir",
)
_KINDS_OF_KEYS = {
    "data.label_column": ("classify", "multilabel", "regress", "tag", "choose"),
    "task.lm_weight": TASK_KINDS[1:],
    "task.class_weights": ("classify", "multilabel", "tag"),
    "task.lookahead": ("tag",),
    "task.beta": ("prefer",),
}
_SMALLEST_FLOAT32 = 1.2e-38  # devices take a smaller number for 0
_KIND_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    tuple: "a tuple of strings, such as \"('<user>', '<bot>')\"",
}


def default_config() -> ConfigDict:
    """Returns every key at its default, which is None for those that are chosen for each run."""
    groups: dict[str, dict[str, Any]] = {}
    for name, key in KEYS.items():
        group, field = name.split(".")
        groups.setdefault(group, {})[field] = key.default
    # Not type safe, so that a path may be a `pathlib.Path`; `checked` tests the types.
    return ConfigDict(
        {group: ConfigDict(fields, type_safe=False) for group, fields in groups.items()}
    )


def preset_path(name: str) -> Path:
    """The file for a path or a bare preset name."""
    if os.path.isfile(path := os.path.expanduser(name)):
        return Path(path)
    installed = Path(__file__).parent / "configs"
    folder = installed if installed.is_dir() else Path(__file__).parents[1] / "configs"
    presets = {file.stem: file for file in sorted(folder.glob("[!_]*.py"))}
    stem = name.lower().removeprefix("configs/").removesuffix(".py")
    if stem not in presets:
        raise UserError(
            f"There is no config {_shown(name)}. Give a Python file or one of: "
            f"{', '.join(presets)}."
        )
    return presets[stem]


def get_config(name: str | os.PathLike[str]) -> ConfigDict:
    """Loads a config.

    Args:
        name: a preset's name, or a Python file whose `get_config()` returns a config.

    Returns:
        A complete and checked config, whose keys may be changed.
    """
    if not isinstance(name, str | os.PathLike):
        raise UserError(f"name cannot be {_shown(name)}. Give a preset's name or a file's path.")
    path = preset_path(os.fspath(name))
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except Exception as error:
        raise UserError(
            f"Cannot load the config {path}: {error!r}. It must be a Python file whose "
            "get_config() returns a ConfigDict, like configs/124m.py."
        ) from error
    return checked(config)


def flatten(config: ConfigDict) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for group, fields in config.items():
        if isinstance(fields, ConfigDict):
            flat |= {f"{group}.{field}": value for field, value in fields.items()}
        else:
            flat[group] = fields
    return flat


def changed(config: ConfigDict, changes: dict[str, Any]) -> ConfigDict:
    """A copy with some dotted keys set."""
    copy = default_config()
    copy.update_from_flattened_dict(flatten(config) | changes)
    return copy


def filled(config: ConfigDict, values: dict[str, Any]) -> ConfigDict:
    """Returns a copy in which those of some dotted keys that were None have these values."""
    return changed(config, {key: value for key, value in values.items() if config[key] is None})


def checked(config: ConfigDict) -> ConfigDict:
    """A complete copy of `config` in which every key is known and every value allowed."""
    if not isinstance(config, ConfigDict):
        raise UserError(f"config must be a ConfigDict from get_config(), not {_shown(config)}.")
    values = {name: check_value(name, value) for name, value in flatten(config).items()}
    config = changed(default_config(), values)
    if not config.train.steps and config.train.epochs == 0:
        raise UserError("The run has no length. Set train.steps or train.epochs above 0.")
    try:
        "".encode(config.data.encoding)  # refuses what is no text encoding too, such as base64
    except (LookupError, ValueError):
        raise UserError(
            f"data.encoding={config.data.encoding} is unknown. Try utf-8, utf-16 or cp1252."
        ) from None
    optimizer = config.optimizer
    if (optimizer.beta2 or 0) > 1 or (optimizer.name, optimizer.beta2) == ("adamw", 1):
        raise UserError(f"optimizer.beta2 cannot be {optimizer.beta2}. Try 0.999.")
    epsilon = optimizer.epsilon
    if epsilon is not None and epsilon < _SMALLEST_FLOAT32 and optimizer.name != "sgd":
        raise UserError(
            f"optimizer.epsilon cannot be {epsilon:g}, which is 0 in float32. Leave it unset, or "
            "try 1e-8."
        )
    if config.memory.step == "layerwise" and config.optimizer.clip_norm:
        raise UserError(
            "The layerwise step never holds the whole gradient, so it cannot clip by its norm. "
            "Set optimizer.clip_norm=0, or memory.step=standard."
        )
    weights, count = config.data.weights, len(sources(config.data))
    if weights and len(weights) != count:
        raise UserError(
            f"data.weights has {len(weights)} number(s), but data.train names {count} source(s). "
            "Give one number for each --data, or none to weigh them by their sizes."
        )
    _check_task(config)
    return config


def sources(data: ConfigDict) -> tuple[str, ...]:
    """Returns the paths that `data.train` names: none, one or several."""
    given = data.train if isinstance(data.train, tuple | list) else [data.train]
    return tuple(os.fspath(path) for path in given if path)


def _check_task(config: ConfigDict) -> None:
    """A key that would do nothing is a sign of a forgotten `task.kind`."""
    kind = config.task.kind
    for name, kinds in _KINDS_OF_KEYS.items():
        if config[name] != KEYS[name].default and kind not in kinds:
            raise UserError(
                f"{name} does not apply to task.kind={kind}. Unset it, or set task.kind to: "
                f"{', '.join(kinds)}."
            )
    for name in ("task.beta", "lora.alpha"):
        if config[name] == 0:
            raise UserError(f"{name} cannot be 0: nothing would be learned. Leave it unset.")


def find_key(name: str) -> Key:
    if name not in KEYS:
        raise UserError(f"There is no config key {name[:80]}. {suggestion(name[:80], KEYS)}")
    return KEYS[name]


def suggestion(name: str, known: Iterable[str]) -> str:
    known = list(known)
    close = [key for key in known if key.endswith("." + name.split(".")[-1])]
    close = close or difflib.get_close_matches(name, known, n=1)
    if close:
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(known)}." if len(known) <= 12 else "The docs list them all."


def check_value(name: str, value: Any) -> Any:
    """The value as the key's own type, or a UserError that says what the key takes."""
    key = find_key(name)
    if value is None and key.default is None:
        return None
    if value is None and name in ("train.steps", "task.class_weights"):
        return key.default
    if key.kind in (int, float):
        return _number(name, key, value)
    if name == "data.weights":
        return _weights(value)
    if name == "data.train" and isinstance(value, tuple | list):
        return _several_paths(name, value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if key.kind is tuple and key.choices and isinstance(value, str):
        value = [part.strip() for part in value.split(",")]
    if key.kind is tuple and isinstance(value, list):
        value = tuple(value)
    if key.kind is tuple and isinstance(value, tuple):
        if not all(isinstance(item, str) and item for item in value):
            raise bad_value(name, value)
    elif type(value) is not key.kind:
        raise bad_value(name, value)
    if name == "task.class_weights" and not value:
        return key.default
    chosen = value if key.kind is tuple else (value,)
    if key.choices and not (chosen and set(chosen) <= set(key.choices)):
        raise UserError(f"{name} cannot be {_shown(value)}. Choose from: {', '.join(key.choices)}.")
    return expanded(name, value) if name in _PATHS else value


def _several_paths(name: str, given: Sequence[Any]) -> str | tuple[str, ...]:
    """Returns the paths as a tuple, or as text if there is only one."""
    if not all(isinstance(path, str | os.PathLike) and path for path in given):
        raise bad_value(name, given)
    paths = tuple(check_value(name, path) for path in given)
    if len(set(paths)) < len(paths):
        raise UserError(
            f"{name} names a source twice: {_shown(paths)}. Name each once, and give one a larger "
            "share with data.weights."
        )
    return paths if len(paths) > 1 else "".join(paths)


def _weights(value: Any) -> tuple[float, ...]:
    """Returns the numbers in a sequence, or in text such as `3,1`."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        parts = value.strip("()[], ").split(",") if isinstance(value, str) else value
        weights = tuple(float(part) for part in parts if part != "")
        if isinstance(parts, tuple | list) and all(0 < weight < math.inf for weight in weights):
            return weights
    other = " The type of the model's weights is precision.weights." * ("float" in _shown(value))
    raise UserError(
        f"data.weights cannot be {_shown(value)}. Give a number above 0 for each source, as in "
        f"3,1.{other}"
    )


def _number(name: str, key: Key, value: Any) -> int | float:
    kind = numbers.Integral if key.kind is int else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind):
        raise bad_value(name, value)
    number: Any = value
    if not key.least <= number < key.below:  # compared first: a huge integer has no float
        most = f" and below {key.below}" if key.below < 2**31 or number >= key.below else ""
        raise UserError(
            f"{name} cannot be {_shown(value)}. Give a number of at least {key.least}{most}."
        )
    return key.kind(value)


def expanded(name: str, path: str) -> str:
    """`path` with its `~` expanded, which a shell leaves alone after `--flag=`."""
    if "\0" in path:
        raise UserError(f"{name} cannot be {_shown(path)}: no path holds a NUL character.")
    path = os.path.expanduser(path)
    # `~notes.txt` may be a file's name, but a folder `~ann` is seldom meant to be made.
    if path.startswith("~") and "/" in path and not os.path.exists(path.split("/")[0]):
        raise UserError(f"{name} cannot be {_shown(path)}: there is no such user. Write it out.")
    return os.path.join(".", path) if path.startswith("~") else path


def bad_value(name: str, value: Any) -> UserError:
    hint = ""
    if name in ("data.train", "data.validation"):
        argument = "data" if name == "data.train" else "validation"
        hint = f" To train from memory, call finetune(config, {argument}=...)."
    kind = _KIND_NAMES[KEYS[name].kind]
    return UserError(f"{name} cannot be {_shown(value)}. It must be {kind}.{hint}")


def _shown(value: Any) -> str:
    """Short, whatever it is given."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "so large"
    return repr(value[:200]) if isinstance(value, str) else reprlib.repr(value)
