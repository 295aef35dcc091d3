"""Stores runs: their folders, checkpoints, records and backups."""
