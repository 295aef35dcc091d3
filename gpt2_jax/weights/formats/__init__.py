"""Holds a reader and a writer for each format of weights."""
