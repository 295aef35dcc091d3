"""Checks the arguments that callers pass. A bad one raises a `UserError` that names it."""

import numbers
import os
import reprlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from gpt2_jax.errors import UserError

PathLike = str | os.PathLike[str]
MOST_PATH_BYTES, MOST_NAME_BYTES = 4095, 255  # Linux's


def shown(value: object) -> str:
    """Returns a short repr of a value for an error message, however large the value is."""
    try:
        return " ".join(reprlib.repr(value).splitlines())
    except ValueError:  # Python refuses to print a number of thousands of digits
        return "a number that large"


def refusal(name: str, value: object, wanted: str) -> UserError:
    return UserError(f"{name} cannot be {shown(value)}. Give {wanted}.")


def whole(name: str, value: object, least: int, most: int) -> int:
    """Returns `value` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(value, numbers.Integral) and least <= int(value) <= most:
        return int(value)
    raise refusal(name, value, f"a whole number from {least:,} to {most:,}")


def number(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, numbers.Real) and not value < least and value <= most:
        return float(value)
    raise refusal(name, value, f"a number from {least:,} to {most:,}")


def switch(name: str, value: object) -> bool:
    """Returns `value` as a bool, if it is True, False, 0, 1 or None."""
    if value is None or (isinstance(value, numbers.Integral | np.bool_) and value in (0, 1)):
        return bool(value)
    raise refusal(name, value, "True or False")


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise UserError(f"{name} cannot be {shown(value)}. Choose from: {', '.join(choices)}.")


def function(name: str, value: object) -> None:
    if not callable(value):
        raise refusal(name, value, "a function")


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise refusal(name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        near = value[max(0, error.start - 20) : error.end + 20]
        raise UserError(f"{name} is not valid Unicode near {near!a}. Give it as UTF-8.") from None
    return str(value)


def texts(name: str, value: object) -> list[str]:
    """Returns a list of strings from one string, or a list, array, table column or generator."""
    if isinstance(value, str):
        return [text(name, value)]
    if hasattr(value, "to_pylist"):  # Arrow's columns yield scalars of their own
        value = value.to_pylist()
    unordered = isinstance(value, bytes | Mapping | set | frozenset)
    if unordered or not isinstance(value, Iterable) or getattr(value, "ndim", 1) != 1:
        raise refusal(name, value, "a string or a list of strings")
    return [text(f"{name}[{index}]", item) for index, item in enumerate(value)]


def ids(name: str, value: object, vocabulary: int) -> list[int]:
    """Returns `value` as a flat list of token ids, if each is below `vocabulary`."""
    try:
        array = np.asarray(value if hasattr(value, "ndim") else list(value))  # type: ignore
    except (TypeError, ValueError, OverflowError):
        array = np.asarray(None)
    if array.ndim == 1 and not array.size:
        return []
    if (
        array.ndim == 1
        and array.dtype.kind in "iu"
        and 0 <= array.min() <= array.max() < vocabulary
    ):
        return array.tolist()
    raise refusal(name, value, f"a flat list of whole numbers from 0 to {vocabulary - 1}")


def data(name: str, value: object) -> object:
    """Returns a checked path, or rows in memory unchanged, since their reader checks them."""
    if isinstance(value, str | os.PathLike):
        return path(name, value)
    is_table = hasattr(value, "column_names") or hasattr(value, "columns")
    if isinstance(value, bytes) or not (isinstance(value, Iterable) or is_table):
        raise refusal(
            name, value, "a path, a list of texts or dicts, a DataFrame or an Arrow table"
        )
    return value


def named_data(paths: list[str]) -> object:
    """Returns the values of a repeated `--data` as the library takes them: always as paths."""
    return list(map(Path, paths)) if paths[1:] else "".join(paths)


def path(name: str, value: object) -> str:
    """Returns a checked path, glob or model name, with `~` expanded. It is safe to re-expand."""
    given = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(given, str) or "\0" in given:
        raise refusal(name, value, "a path, as a string or a pathlib.Path")
    try:
        raw = os.fsencode(given)
    except UnicodeEncodeError:
        raise refusal(name, value, "a path that this system can spell") from None
    too_long = len(raw) > MOST_PATH_BYTES or max(map(len, raw.split(b"/"))) > MOST_NAME_BYTES
    if too_long and not given.startswith("tfds:"):
        raise refusal(name, value, "a path; this is too long to be one")
    expanded = os.path.expanduser(given)
    if not expanded.startswith("~"):
        return expanded
    first = given.split("/")[0]
    if os.path.lexists(first):  # its name only looks like a user's home
        return os.path.abspath(given)
    raise UserError(f"{name} begins with {first}, but there is no such user. Give the whole path.")
