"""The presets. Each file changes a few of the defaults in `gpt2_jax.config`."""
