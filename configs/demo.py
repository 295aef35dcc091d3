"""A few minutes on a laptop: GPT-2 124M learns to keep the log of a ship's cat."""

from pathlib import Path

from ml_collections import ConfigDict

from gpt2_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.source = "124M"
    config.data.train = str(Path(__file__).resolve().with_name("demo.txt"))
    config.data.seq_len = 128
    config.train.steps = 20
    config.train.batch_size = 4
    config.train.eval_every = 10
    config.train.eval_sequences = 8
    config.train.sample_every = 20
    config.train.sample_tokens = 80
    config.train.sample_prompt = "Day 81."
    config.optimizer.warmup_steps = 3
    return config
