"""Rows with labels, for the tasks that have a head: files -> items -> windows of tokens."""
