"""Writes rows with their results as CSV, TSV, JSON or JSON Lines, in constant memory."""

import contextlib
import csv
import itertools
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TextIO

from gpt2_jax import hosts
from gpt2_jax.checkpoint import atomic, outputs
from gpt2_jax.errors import UserError, notice

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (*_DELIMITERS, ".jsonl", ".json")
# A spreadsheet computes nothing from a number, or from signs without an operand.
_NO_FORMULA = re.compile(
    r" *(?:[+-]?(?:\d[\d,]*(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?%?|[-+/]+|[=@]) *"
)
MOST_COLUMNS = 16384  # a spreadsheet's limit

Write = Callable[[Mapping[str, object]], object]


def check_output(output: str, inputs: Iterable[str | Path]) -> None:
    if output:
        outputs.check_output(output, inputs)
        if Path(output).exists() and not Path(output).is_file():
            raise UserError(f"{output} is not a file. Name a file as --output.")


def joined(row: Mapping[str, object], results: Mapping[str, object]) -> dict[str, object]:
    """Returns the row with its results added. A result whose name is taken gets `model_` first."""
    both = dict(row)
    for name, value in results.items():
        while name in both:
            name = f"model_{name}"
        both[name] = value
    return both


@contextlib.contextmanager
def opened(output: str) -> Iterator[TextIO]:
    """Yields a file that is written atomically, or stdout if `output` is empty.

    Every host but the leader gets stdout too.
    """
    if not output or not hosts.is_leader():
        yield sys.stdout
        return
    with (
        atomic.new_file(Path(output)) as partial,
        open(partial, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield file
    notice(f"Wrote {output}")


@contextlib.contextmanager
def writer(output: str, inputs: Iterable[str | Path]) -> Iterator[Write]:
    """Yields a function that writes a row to `output`, or to stdout if that is empty.

    It refuses an `output` that is one of `inputs`.
    """
    check_output(output, inputs)
    if output:
        check_suffix(output)
    with table_writer(output) as write:
        yield write


def check_suffix(output: str) -> None:
    if Path(output).suffix.lower() not in SUFFIXES:
        raise UserError(
            f"The output {output[-200:]} must end in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}."
        )


@contextlib.contextmanager
def table_writer(output: str) -> Iterator[Write]:
    """Yields a function that writes a row in the extension's format, or else as JSON Lines."""
    suffix = Path(output).suffix.lower() if hosts.is_leader() else ""
    with opened(output) as file:
        if suffix in _DELIMITERS:
            with _table(file, Path(output).parent, _DELIMITERS[suffix]) as write:
                yield write
        elif suffix == ".json":
            commas = itertools.chain([""], itertools.repeat(","))
            file.write("[")
            yield lambda row: file.write(f"{next(commas)}\n{json.dumps(row)}")
            file.write("\n]\n")
        else:
            yield lambda row: print(json.dumps(row), file=file, flush=not output)


@contextlib.contextmanager
def _table(file: TextIO, folder: Path, delimiter: str) -> Iterator[Write]:
    """Yields a row writer that spools to disk, since the last row may still add a column."""
    names: dict[str, object] = {}
    with tempfile.TemporaryFile("w+", encoding="ascii", dir=folder) as waiting:

        def write(row: Mapping[str, object]) -> None:
            names.update(dict.fromkeys(row))
            if len(names) > MOST_COLUMNS:
                raise UserError(f"The rows have over {MOST_COLUMNS:,} columns. Write a .jsonl.")
            print(json.dumps(row), file=waiting)

        yield write
        waiting.seek(0)
        table = csv.writer(file, delimiter=delimiter)
        table.writerow(map(cell, names))
        for row in map(json.loads, waiting):
            table.writerow(cell(row.get(name)) for name in names)


def cell(value: object) -> str:
    """Returns a value as a cell, with an apostrophe before text that would run as a formula."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    is_formula = re.match(r"\s*[=+\-@]|[\t\r]", value) and not _NO_FORMULA.fullmatch(value)
    return f"'{value}" if is_formula else value
