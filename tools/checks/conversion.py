"""The checks of `gpt2_jax.convert` that are too long for the tests. Run from the checkout.

  python -m tools.checks.conversion memory 774M
      Converts in all nine directions, and reports the peak resident memory of each.
  python -m tools.checks.conversion bytes models/355M
      Takes a folder that OpenAI released through Orbax and back, and compares the files.

Scratch files, four times the model's size, go to TMPDIR. It needs Linux or macOS.
"""

import argparse
import filecmp
import hashlib
import itertools
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

LIMIT_GIB = 4.5
FORMATS = ("huggingface", "openai", "orbax")
DATA = "model.ckpt.data-00000-of-00001"
WEIGHTS = {"huggingface": "model.safetensors", "openai": DATA}


def convert(model: str | Path, format: str, output: Path) -> float:
    """Runs the command, and returns its peak resident GiB."""
    flags = [f"--model={model}", f"--format={format}", f"--output={output}"]
    command = [sys.executable, "-m", "gpt2_jax.convert", *flags]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(
        os.posix_spawn(command[0], command, os.environ, file_actions=quiet), 0
    )
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30


def digest(file: Path) -> str:
    with open(file, "rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def check_memory(model: str, scratch: Path) -> bool:
    """The first conversion to each format is kept, as a source and to compare the others with."""
    passed, digests = True, {}
    for source, format in itertools.product(FORMATS, FORMATS):
        first = source == FORMATS[0]
        output, start = scratch / (format if first else "result"), time.monotonic()
        peak = convert(model if first else scratch / source, format, output)
        line = f"{source:>11} -> {format:<11} {peak:5.2f} GiB {time.monotonic() - start:4.0f} s"
        passed &= peak < LIMIT_GIB
        if format in WEIGHTS:
            found = digest(output / WEIGHTS[format])
            passed &= digests.setdefault(format, found) == found
            line += f"  sha256 {found[:12]}"
        print(line, flush=True)
        if not first:
            shutil.rmtree(output)
    return passed


def check_bytes(released: str, scratch: Path) -> bool:
    convert(released, "orbax", scratch / "orbax")
    convert(scratch / "orbax", "openai", scratch / "openai")
    names = [DATA, "model.ckpt.index", "checkpoint", "encoder.json", "vocab.bpe"]
    same, _, _ = filecmp.cmpfiles(released, scratch / "openai", names, shallow=False)
    for name in names:
        print(f"{name}: {'identical' if name in same else 'DIFFERENT'}")
    return same == names


def main() -> None:
    checks = {"memory": check_memory, "bytes": check_bytes}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=checks)
    parser.add_argument("model", help="memory: a Hugging Face SOURCE; bytes: OpenAI's folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        passed = checks[arguments.check](arguments.model, Path(scratch))
    print("Passed." if passed else "FAILED.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
