"""Fine-tunes every weight of GPT-Neo 125M."""

from ml_collections import ConfigDict

from gpt2_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.source = "neo-125m"
    return config
