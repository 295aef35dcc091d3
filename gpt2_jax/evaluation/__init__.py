"""Runs a model over given tokens, and measures it by what comes out."""
