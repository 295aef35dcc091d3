"""Fine-tunes every weight of GPT-Neo 125M."""

from ml_collections import ConfigDict

from gpt2_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.source = "neo-125m"
    config.data.seq_len = 2048
    config.train.epochs = 3.0  # stop sooner if the validation loss rises
    config.train.batch_size = 4
    config.optimizer.warmup_steps = 10
    config.optimizer.schedule = "cosine"
    return config
