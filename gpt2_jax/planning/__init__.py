"""Devices, candidate recipes, their memory, and advice."""
