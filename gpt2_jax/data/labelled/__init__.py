"""Reads labelled rows into items and then token windows, for the tasks that have a head."""
