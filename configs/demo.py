"""A few minutes on a laptop: GPT-2 124M learns to keep the log of a ship's cat."""

from pathlib import Path

from ml_collections import ConfigDict

from gpt2_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.source = "124M"
    config.data.train = str(Path(__file__).resolve().with_name("demo.txt"))
    config.train.epochs = 1.0  # in a second pass, so short a text would be learned by heart
    config.train.sample_prompt = "Day 81. Fog."
    return config
