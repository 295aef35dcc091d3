"""Finds the model that a SOURCE names, and reads and writes each format of weights."""
