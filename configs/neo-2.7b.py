"""Fine-tunes every weight of GPT-Neo 2.7B on one 16 GB accelerator."""

from ml_collections import ConfigDict

from gpt2_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.source = "neo-2.7b"
    config.data.seq_len = 2048
    config.train.epochs = 3.0  # stop sooner if the validation loss rises
    config.train.batch_size = 4
    config.optimizer.warmup_steps = 10
    config.optimizer.schedule = "cosine"
    config.optimizer.learning_rate = 3e-5  # as `auto` scales it with the width
    config.memory.step = "layerwise"
    config.precision.weights = "bfloat16"
    return config
