"""Importing the package changes nothing that belongs to the process."""

import subprocess
import sys

import pytest

from tests import support

# The libraries come first: what they do as they are imported is not ours to undo.
PROGRAM = """
import asyncio, importlib, logging, os, pkgutil, signal, sys, threading, warnings
import absl.flags, absl.logging, flax.linen, huggingface_hub, jax, numpy, orbax.checkpoint
import fastapi, IPython, sklearn.base, uvicorn

def state():
    loggers = map(logging.getLogger, (None, "absl", "asyncio"))
    return {
        "hooks": (sys.unraisablehook, sys.excepthook, threading.excepthook),
        "loggers": [(x.level, x.filters[:], x.handlers[:]) for x in loggers],
        "signals": [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)],
        "environment": dict(os.environ),
        "warnings": warnings.filters[:],
        "flags": set(absl.flags.FLAGS),
        "jax": {key: jax.config.values[key] for key in options},
        "devices": jax._src.xla_bridge.backends_are_initialized(),
        "numpy": (numpy.geterr(), numpy.get_printoptions()),
        "threads": threading.active_count(),
    }

options = list(jax.config.values)
before = state()
import gpt2_jax
for module in pkgutil.walk_packages(gpt2_jax.__path__, "gpt2_jax."):
    importlib.import_module(module.name)
print([key for key, value in state().items() if value != before[key]])
print([name for name in sys.modules if name.startswith("sentencepiece") and "pb2" in name])
"""


@pytest.mark.slow
def test_importing_changes_no_global_state_and_needs_no_generated_protobuf_module():
    line = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(line, env=support.environment(), capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[]", "[]"], done.stderr
