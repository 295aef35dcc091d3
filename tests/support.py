"""Helpers that tests of every package use."""

import importlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def skip(reason):
    """In CI nothing may be missing, so there a skip is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def oracle(name):
    """Imports a package of the `oracles` extra."""
    if importlib.util.find_spec(name) is None:
        skip(f"{name} is not installed (pip install '.[oracles]')")
    return importlib.import_module(name)


def command_line(command, *args):
    return [sys.executable, "-m", f"gpt2_jax.{command}", *map(str, args)]


def environment(**extra):
    return os.environ | {"PYTHONPATH": str(ROOT)} | extra


def run(command, *args, code=0, env=None, **options):
    """Runs one of our commands in a real process, and checks its exit code."""
    result = subprocess.run(
        command_line(command, *args),
        capture_output=True,
        encoding="utf-8",
        env=environment(**env or {}),
        timeout=600,
        **options,
    )
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result
