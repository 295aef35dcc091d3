"""Writes the tables of keys in docs/configuration.md again, from their declarations.

python -m tools.config_table
"""

from pathlib import Path

from gpt2_jax.config import manual

PAGE = Path(__file__).parents[1] / "docs/configuration.md"

if __name__ == "__main__":
    introduction = PAGE.read_text("utf-8").partition("## `model`")[0]
    PAGE.write_text(introduction + manual.tables(), "utf-8")
