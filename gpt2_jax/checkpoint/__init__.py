"""Orbax, the run folder, the Hub and atomic writes."""
