"""The TPU's attention kernel. The only module that imports Pallas."""

import jax
from jax.experimental.pallas.ops.tpu import splash_attention as splash


def attend(q: jax.Array, k: jax.Array, v: jax.Array, interpret: bool) -> jax.Array:
    """All are [rows, heads, length, head size], with a length that 128 divides."""
    _, heads, length, _ = q.shape
    block = next(size for size in (512, 256, 128) if length % size == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((length, length))] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            block_kv_dkv=block,
            use_fused_bwd_kernel=True,
        ),
        residual_checkpoint_name="product",
        interpret=interpret,
    )
    return jax.vmap(kernel)(q, k, v)
