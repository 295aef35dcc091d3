"""The training state, the two steps and the optimizers."""
