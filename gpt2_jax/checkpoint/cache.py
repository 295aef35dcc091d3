"""Says where things that can be made again are kept."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """Returns the folder `kind` in $GPT2_JAX_CACHE, or else in ~/.cache/gpt2_jax."""
    return Path(os.environ.get("GPT2_JAX_CACHE") or Path.home() / ".cache" / "gpt2_jax") / kind
