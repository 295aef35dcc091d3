"""Runs a model over given tokens to compute scores, embeddings, predictions and metrics."""
