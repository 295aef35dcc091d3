"""Fine-tunes every weight of GPT-Neo 2.7B on one 16 GB accelerator."""

from ml_collections import ConfigDict

from gpt2_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model.source = "neo-2.7b"
    # Each block is updated as soon as its gradient exists, and the weights take half the room.
    config.memory.step = "layerwise"
    config.precision.weights = "bfloat16"
    return config
