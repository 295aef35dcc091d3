"""Holds a reader for each file format."""
