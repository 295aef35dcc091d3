"""A reader for each container."""
