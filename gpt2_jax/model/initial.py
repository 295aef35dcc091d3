"""GPT-2's initialization, one tensor at a time and the same on any mesh."""

import zlib

import numpy as np

from gpt2_jax.model.shape import Shape, is_matrix


def initial_tensor(name: str, dims: tuple[int, ...], shape: Shape, seed: int) -> np.ndarray:
    if not is_matrix(name):
        return np.full(dims, name.endswith("/g"), np.float32)
    spread = 0.01 if name == "wpe" else 0.02
    if "c_proj" in name:  # keeps the residual stream's size independent of the depth
        spread /= (2 * shape.n_layer) ** 0.5
    values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(
        dims, np.float32
    )
    values *= spread
    return values
