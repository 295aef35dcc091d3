"""Files that hold named tensors, whatever the model: each is indexed first, and read by tensor."""
