"""Reads preference pairs, each a chosen and a rejected answer to one prompt."""
