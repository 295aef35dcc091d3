"""Measures `prepare` beside plain batch encoding with `tokenizers`.

python -m tools.benchmarks.prepare TEXT_FILE --megabytes 100 1000

The corpus is TEXT_FILE repeated. The peer encodes the same text from memory in pieces of 16,000
characters, and neither reads, converts nor writes anything. It runs just before and just after
`prepare`, so that a change in the machine's load shows.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tokenizers


def run_prepare(folder: Path, model: str) -> dict[str, float]:
    flags = {"data": "corpus.txt", "output": "tokens.bin", "cache_dir": "cache"}
    command = [sys.executable, "-m", "gpt2_jax.prepare", f"--model={model}"]
    command += [f"--{name}={folder / value}" for name, value in flags.items()]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    if status:
        sys.exit("prepare failed")
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mib": usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10),
    }


def run_peer(model: str, text: str, megabytes: int) -> dict[str, int]:
    """In a process of its own, because a child's peak memory starts at its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(encode_plainly, model, text, megabytes).result()


def encode_plainly(model: str, text: str, megabytes: int) -> dict[str, int]:
    from gpt2_jax.weights.resolve import resolve

    stored = resolve(model).tokenizer().huggingface_files()["tokenizer.json"]
    peer = tokenizers.Tokenizer.from_buffer(stored)
    pieces = [text[i : i + 16_000] for i in range(0, len(text), 16_000)]
    repeats = max(1, megabytes * 10**6 // len(text))
    start, cpu_start = time.perf_counter(), time.process_time()
    tokens = sum(len(row) for _ in range(repeats) for row in peer.encode_batch(pieces))
    return {
        "tokens_per_second": round(tokens / (time.perf_counter() - start)),
        "tokens_per_cpu_second": round(tokens / (time.process_time() - cpu_start)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--peer_megabytes", type=int, default=25)
    parser.add_argument("--model", default="124M")
    args = parser.parse_args()
    content = args.text_file.read_bytes()
    peer = (args.model, content.decode(), args.peer_megabytes)
    print(json.dumps({"peer": run_peer(*peer)}), flush=True)
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            with open(folder / "corpus.txt", "wb") as corpus:
                corpus.writelines([content] * max(1, round(megabytes * 10**6 / len(content))))
            first, second = run_prepare(folder, args.model), run_prepare(folder, args.model)
            tokens = (folder / "tokens.bin").stat().st_size // 2
        first["tokens_per_second"] = round(tokens / first["seconds"])
        first["tokens_per_cpu_second"] = round(tokens / first["cpu_seconds"])
        result = {"megabytes": megabytes, "tokens": tokens, "first": first, "second": second}
        print(json.dumps(result), flush=True)
        print(json.dumps({"peer": run_peer(*peer)}), flush=True)


if __name__ == "__main__":
    main()
