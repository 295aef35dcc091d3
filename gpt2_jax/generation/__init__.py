"""Generates text: it holds the decoding engine, and the ways of drawing a token."""
