"""Reads files of named tensors, whatever the model: first an index, then a tensor at a time."""
