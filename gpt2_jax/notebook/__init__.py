"""Implements the cells of colab/finetune_gpt2.ipynb. This package is not a public interface."""

from gpt2_jax.notebook.machine import check_machine
from gpt2_jax.notebook.session import Session

__all__ = ["Session", "check_machine"]
