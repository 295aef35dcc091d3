"""Readers give documents, a cache holds tokens, batches come from the cache."""
