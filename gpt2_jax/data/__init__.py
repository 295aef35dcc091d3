"""Reads data files into documents, caches their tokens, and draws batches from the cache."""
