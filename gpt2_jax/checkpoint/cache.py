"""Says where things that can be made again are kept."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("GPT2_JAX_CACHE") or Path.home() / ".cache" / "gpt2_jax") / kind
