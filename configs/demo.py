"""A few minutes of fine-tuning GPT-2 124M on a laptop, with a sample before and after."""

from ml_collections import ConfigDict

from gpt2_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.source = "124M"
    config.data.seq_len = 128
    config.train.steps = 20
    config.train.batch_size = 4
    config.train.eval_every = 10
    config.train.eval_sequences = 8
    config.train.sample_every = 20
    config.train.sample_tokens = 60
    config.train.sample_prompt = "A function is"
    config.optimizer.warmup_steps = 3
    return config
