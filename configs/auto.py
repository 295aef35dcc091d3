"""The preset of a command that names none: GPT-2 124M, unless `--model` says otherwise."""

from ml_collections import ConfigDict

from gpt2_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.source = "124M"
    return config
