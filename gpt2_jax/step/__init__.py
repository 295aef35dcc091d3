"""This package defines the training state, the two kinds of step and the optimizers."""
