"""Trains a small GPT-2 from random weights. For 124M's shape use 12, 12, 768 and 1024."""

from ml_collections import ConfigDict

from gpt2_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.n_layer = 6
    config.model.n_head = 6
    config.model.n_embd = 384
    config.model.n_ctx = 256
    # For a language other than English, learn a vocabulary: config.model.tokenizer = "train"
    return config
