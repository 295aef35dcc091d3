"""Calls the TPU's attention kernel. No other module imports Pallas."""

import jax
from jax._src import xla_bridge
from jax.experimental.pallas.ops.tpu import splash_attention as splash


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    interpret: bool,
    segments: jax.Array | None = None,
    window: int = 0,
) -> jax.Array:
    """Computes causal attention with the splash kernel.

    Args:
        q, k, v: [rows, heads, length, head size], with a length that 128 divides; `q` is scaled.
        interpret: Runs the kernel as plain JAX, on any device.
        segments: int32 [rows, length]. A query sees only the keys of its own segment.
        window: The positions that a query sees, its own included; 0 is all.
    """
    _lower_as_for_export()
    _, heads, length, _ = q.shape
    block = next(size for size in (512, 256, 128) if length % size == 0)
    mask: splash.Mask = splash.CausalMask((length, length))
    if 0 < window < length:
        mask = splash.LocalMask((length, length), (window - 1, 0), offset=0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(
            block_q=block,
            block_kv=block,
            block_q_dkv=block,
            # With several blocks of keys, the queries' gradient is written for each and summed.
            block_kv_dkv=length if length <= 1024 else block,
            block_kv_dkv_compute=block,
            # Heads of 64 would be padded to 128 lanes, and copied to get there.
            k_layout=splash.QKVLayout.SEQ_MINOR,
            v_layout=splash.QKVLayout.SEQ_MINOR,
            use_fused_bwd_kernel=True,
        ),
        residual_checkpoint_name="product",
        interpret=interpret,
    )
    ids = None if segments is None else splash.SegmentIds(q=segments, kv=segments)
    return jax.vmap(kernel)(q, k, v, ids)


def _lower_as_for_export() -> None:
    """JAX 0.7.2 writes kernels in Mosaic's version 8, and the libtpu that Colab pairs it with
    reads only 7. `jax.export` writes 7, and this switch does the same for every program.

    Later releases lack the switch. If one of them meets too old a libtpu, `kernel_check` notices.
    """
    getattr(xla_bridge, "FORCE_FORWARD_COMPAT_LOWERING_PLATFORMS", set[str]()).add("tpu")
