"""Checks GGUF exports with llama.cpp: the greedy text in float32, and the perplexity of q8_0.

python -m tools.checks.gguf wikitext2_test.txt [--model=124M] [--llama=FOLDER_OF_ITS_PROGRAMS]
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import gpt2_jax

PROMPTS = [
    "Alan Turing theorized that computers would one day become",
    "Café 世界, 12345:\n\n It's",
]
NEW_TOKENS = 40
CONTEXT = 512
TOLERANCES = {"float32": 0.001, "float16": 0.01, "q8_0": 0.01}


def llama(program: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
    line = [str(part) for part in (program, "--ctx-size", CONTEXT, *arguments)]
    return subprocess.run(
        line, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", check=True
    )


def same_text(model: "gpt2_jax.Model", programs: Path, file: Path, prompt: str) -> bool:
    options = ["--temp", 0, "-n", NEW_TOKENS, "-no-cnv", "--no-escape"]
    theirs = llama(programs / "llama-completion", "-m", file, "-p", prompt, *options).stdout
    (ours,) = model.generate(prompt, max_new_tokens=NEW_TOKENS, temperature=0)
    same = theirs.removesuffix("\n\n").removesuffix(" [end of text]\n") == ours
    print(f"same greedy text: {ours!r}" if same else f"ours {ours!r}\nllama.cpp's {theirs!r}")
    return same


def our_perplexity(model: "gpt2_jax.Model", text: str, chunks: int) -> float:
    """As llama.cpp takes it: on the second half of each chunk."""
    losses = []
    for ids in np.reshape(model.encode(text)[: chunks * CONTEXT], (chunks, CONTEXT)):
        scores = np.asarray(jax.nn.log_softmax(model.logits(ids)[CONTEXT // 2 : -1]))
        losses.append(-scores[np.arange(len(scores)), ids[CONTEXT // 2 + 1 :]])
    return math.exp(np.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--model", default="124M")
    parser.add_argument("--llama", type=Path, default=Path(), help="if they are not on the PATH")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    args = parser.parse_args()
    model = gpt2_jax.load(args.model, compute="float32")
    text = args.text_file.read_text("utf-8")[: 20 * CONTEXT * args.chunks]
    ours, verdicts = our_perplexity(model, text, args.chunks), []
    print(f"our perplexity: {ours:.4f}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder, sample = Path(scratch, "export"), Path(scratch, "text")
        file = folder / "model.gguf"
        sample.write_text(text, "utf-8")
        model.save(folder, "gguf", "float32")
        verdicts += [same_text(model, args.llama, file, prompt) for prompt in PROMPTS]
        for dtype in args.dtypes:
            model.save(folder, "gguf", dtype, overwrite=True)
            options = ["-m", file, "-f", sample, "--chunks", args.chunks, "--no-escape"]
            result = llama(args.llama / "llama-perplexity", *options)
            theirs = float(re.findall(r"PPL = ([\d.]+)", result.stdout + result.stderr)[-1])
            verdicts.append(abs(theirs / ours - 1) <= TOLERANCES[dtype])
            size = file.stat().st_size / 2**20
            print(f"{dtype}: {theirs:.4f} ({theirs / ours - 1:+.2%}), {size:.0f} MiB", flush=True)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
