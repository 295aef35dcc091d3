"""Prompts from a file, and samples to a file or the terminal."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gpt2_jax.errors import UserError
from gpt2_jax.inference import row_files
from gpt2_jax.inference.requests import Piece

MOST_PROMPT_BYTES = 2**28

Row = Mapping[str, object]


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


def as_answers(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Drops the space between a prompt and its answer, which the answer's first token holds."""
    begun: set[int] = set()
    for piece in pieces:
        yield piece if piece.sample in begun else piece._replace(text=piece.text.removeprefix(" "))
        if piece.text:
            begun.add(piece.sample)


def write(
    pieces: Iterator[Piece], rows: Sequence[Row], field: str, each: int, output: str, kind: str
) -> list[str]:
    """Writes pieces that are in order, `each` samples for a row, and returns the samples.

    `kind` is "text" for the samples alone, or "jsonl" or "csv" for each as `field` of its row.
    """
    texts: list[str] = []
    parts: list[str] = []
    names = list(dict.fromkeys(name for row in rows for name in row))
    while field in names:
        field = f"model_{field}"
    with row_files.opened(output) as file:
        table = csv.writer(file)
        if kind == "csv":
            table.writerow(map(row_files.cell, [*names, field]))
        for piece in pieces:
            parts.append(piece.text)
            if kind == "text":
                end = "\n" if piece.sample == len(rows) * each - 1 else "\n\n"
                print(piece.text, end=end * piece.last, file=file, flush=True)
            if not piece.last:
                continue
            texts.append("".join(parts))
            parts, row = [], {**rows[piece.sample // each], field: texts[-1]}
            if kind == "jsonl":
                print(json.dumps(row), file=file, flush=True)
            elif kind == "csv":
                table.writerow(row_files.cell(row.get(name)) for name in [*names, field])
    return texts
