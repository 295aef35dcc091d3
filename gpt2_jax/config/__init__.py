"""The edge where users' config files meet the package.

Users hold a ConfigDict, which they may change. All other code holds a frozen `keys.Config`.
"""

import os
import runpy
from collections.abc import Mapping
from pathlib import Path

from ml_collections import ConfigDict

from gpt2_jax.config import checks
from gpt2_jax.config.keys import AUTOMATIC as AUTOMATIC
from gpt2_jax.config.keys import GROUPS, Config
from gpt2_jax.errors import UserError


def default_config() -> ConfigDict:
    """Returns every key at its default, which is None for those that are chosen for each run."""
    return as_config_dict(Config())


def changed(config: ConfigDict, changes: Mapping[str, object]) -> ConfigDict:
    """Returns a copy with some dotted keys set, for a config file."""
    copy = default_config()
    copy.update_from_flattened_dict({**flatten(config), **changes})
    return copy


def as_config_dict(config: Config) -> ConfigDict:
    # Not type safe, so that a path may be a `pathlib.Path`; `checked` tests the types.
    return ConfigDict({name: ConfigDict(vars(config[name]), type_safe=False) for name in GROUPS})


def flatten(config: ConfigDict) -> dict[str, object]:
    flat: dict[str, object] = {}
    for group, fields in config.items():
        if isinstance(fields, ConfigDict):
            flat |= {f"{group}.{field}": value for field, value in fields.items()}
        else:
            flat[group] = fields
    return flat


def checked(config: ConfigDict | Config) -> Config:
    """Returns the complete config, if every key is known and every value allowed."""
    if not isinstance(config, ConfigDict | Config):
        raise UserError(
            f"config must be a ConfigDict from get_config(), not {checks.shown(config)}."
        )
    return checks.from_values(config.flat() if isinstance(config, Config) else flatten(config))


def presets() -> dict[str, Path]:
    """Returns the file of each preset, by its name."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("[!_]*.py"))}


def preset_path(name: str) -> Path:
    """Returns the file for a path or for a preset's name."""
    if os.path.isfile(path := os.path.expanduser(name)):
        return Path(path)
    known, stem = presets(), name.lower().removeprefix("configs/").removesuffix(".py")
    if stem not in known:
        raise UserError(
            f"There is no config {checks.shown(name)}. Give a Python file or one of: "
            f"{', '.join(known)}."
        )
    return known[stem]


def load(name: str | os.PathLike[str]) -> Config:
    """Returns a preset by its name, or the config that a Python file's `get_config()` returns."""
    path = preset_path(os.fspath(name))
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except Exception as error:
        raise UserError(
            f"Cannot load the config {path}: {error!r}. It must be a Python file whose "
            "get_config() returns a ConfigDict, like configs/124m.py."
        ) from error
    return checked(config)


def get_config(name: str | os.PathLike[str]) -> ConfigDict:
    """Returns what `load` does, as a ConfigDict whose keys may be changed."""
    return as_config_dict(load(name))
