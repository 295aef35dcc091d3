#!/usr/bin/env python3
"""The same command as `python -m gpt2_jax.convert`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # also without installing
    from gpt2_jax.convert import main

    main()
