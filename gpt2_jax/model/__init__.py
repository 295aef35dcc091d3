"""Defines GPT-2 as Flax modules, with its attention kernels and its loss."""
