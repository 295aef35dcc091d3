"""Fine-tunes every weight of GPT-2 124M."""

from ml_collections import ConfigDict

from gpt2_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.source = "124M"
    return config
