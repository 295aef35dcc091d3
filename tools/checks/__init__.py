"""A check passes or fails: `python -m tools.checks.NAME`, from the checkout."""
