"""Optimizers, the two steps, the loop, reporting and the memory plan."""
