"""Needs only a model and data: the keys left unset are chosen from the data and the device."""

from ml_collections import ConfigDict

from gpt2_jax.config import AUTOMATIC, changed, default_config


def get_config() -> ConfigDict:
    config = changed(default_config(), dict.fromkeys(AUTOMATIC))
    config.model.source = "124M"
    config.data.holdout = "random"  # a file may be sorted
    config.optimizer.schedule = "cosine"
    return config
