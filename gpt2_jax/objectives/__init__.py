"""What a model is trained for, a file each, and the batches that all of them share."""
