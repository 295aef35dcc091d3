"""Fine-tunes every weight of GPT-2 355M."""

from ml_collections import ConfigDict

from gpt2_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.source = "355M"
    config.train.epochs = 3.0  # stop sooner if the validation loss rises
    config.train.batch_size = 8
    config.optimizer.warmup_steps = 10
    config.optimizer.schedule = "cosine"
    return config
