"""Renders a model's own chat template, which is a stranger's program.

Jinja's sandbox keeps it from files and from Python's insides, but not from looping or from
filling the memory. So it runs in a small process of its own, which serves one call after another.
"""

import atexit
import contextlib
import json
import subprocess
import sys
import threading
from pathlib import Path

from gpt2_jax.aliases import Json
from gpt2_jax.errors import UserError

MAX_SECONDS = 5.0
MAX_CHARACTERS = 1 << 24
MAX_MEMORY = 1 << 30

_lock = threading.Lock()
_workers: list[subprocess.Popen[bytes]] = []  # none or one


def render(template: str, variables: Json) -> str:
    """Returns the text that transformers' `apply_chat_template` makes of a template and its
    variables.
    """
    limits = {"seconds": MAX_SECONDS, "characters": MAX_CHARACTERS}
    with _lock:
        answer = _ask({"template": template, "variables": variables, **limits})
    if "text" in answer:
        return answer["text"]
    if "refusal" in answer:
        raise UserError(f"The model's chat_template refuses these messages: {answer['refusal']}")
    raise UserError(
        f"The model's chat_template cannot be used: {answer['failure']}. Correct it in the "
        "model's folder, or fine-tune the model on dialogue, which gives it a new one."
    )


def _ask(request: Json) -> Json:
    if _workers and _workers[0].poll() is not None:
        _stop()
    if not _workers:
        _workers.append(_start())
    worker, line = _workers[0], b""
    assert worker.stdin and worker.stdout
    try:
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.write(json.dumps(request).encode() + b"\n")
            worker.stdin.flush()
            line = worker.stdout.readline()
    finally:
        if not line.endswith(b"\n"):  # also after an interrupt, or its answer would be the next's
            _stop()
    if not line.endswith(b"\n"):
        return {"failure": f"it did not finish within {MAX_SECONDS:g} seconds"}
    return json.loads(line)


def _start() -> subprocess.Popen[bytes]:
    script = Path(__file__).with_name("sandbox_worker.py")
    return subprocess.Popen(
        [sys.executable, "-P", str(script), str(MAX_MEMORY)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for us to handle
    )


@atexit.register
def _stop() -> None:
    while _workers:
        with contextlib.suppress(BrokenPipeError), _workers.pop() as worker:
            worker.kill()
