"""Finding a model SOURCE, and reading and writing each format."""
