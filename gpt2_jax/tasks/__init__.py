"""Defines each task: how it reads rows, what its loss is, and how its predictions are scored."""
