"""A benchmark prints figures: `python -m tools.benchmarks.NAME`, from the checkout."""
