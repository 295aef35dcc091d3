"""Prompts from a file, and samples to a file or the terminal."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from gpt2_jax.errors import UserError, notice
from gpt2_jax.inference.generation import Piece
from gpt2_jax.storage import atomic

MOST_PROMPT_BYTES = 2**28


def read_prompts(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MOST_PROMPT_BYTES:
            raise UserError(f"{path} is over {MOST_PROMPT_BYTES >> 20} MiB. Split it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check --prompts_file.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if prompts := [line for line in text.split("\n") if line.strip()]:
        return prompts
    raise UserError(f"{path} is empty. Write one prompt on each line.")


@contextlib.contextmanager
def _opened(output: str) -> Iterator[TextIO]:
    if not output:
        yield sys.stdout
        return
    path = Path(output).expanduser()
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a file. Name a file as --output.")
    with atomic.new_file(path) as partial, open(partial, "w", encoding="utf-8") as file:
        yield file
    notice(f"Wrote {path}")


def write(pieces: Iterator[Piece], prompts: list[str], each: int, output: str) -> list[str]:
    """Writes pieces that are in order, `each` samples a prompt. Returns the samples."""
    as_json, texts = output.lower().endswith(".jsonl"), [""] * (len(prompts) * each)
    with _opened(output) as file:
        for sample, text, last in pieces:
            texts[sample] += text
            if not as_json:
                end = "\n" if sample == len(texts) - 1 else "\n\n"
                print(text, end=end * last, file=file, flush=True)
            elif last:
                print(
                    json.dumps({"prompt": prompts[sample // each], "text": texts[sample]}),
                    file=file,
                )
    return texts
