"""A command's standard streams, which may be closed or lose their reader at any time."""

import errno
import io
import os
import sys
from typing import TYPE_CHECKING, TextIO

from gpt2_jax.errors import UserError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class ReaderLeft(Exception):
    """Nobody reads stdout any more, as after `| head`."""


class _Output(io.FileIO):
    """After a first failed write, all others are dropped."""

    def __init__(self, number: int, needs_reader: bool) -> None:
        super().__init__(number, "w", closefd=False)
        self._needs_reader, self._lost = needs_reader, False

    def write(self, data: "ReadableBuffer") -> int:
        try:
            if not self._lost:
                return super().write(data)
        except OSError as error:
            self._lost, left = True, error.errno in (errno.EPIPE, errno.EIO)
            if left and self._needs_reader:
                raise ReaderLeft from None
            if not left and self.fileno() == 1:  # results were wanted, and are incomplete
                raise UserError(
                    f"Cannot write to the standard output: {error.strerror}. Send it elsewhere."
                ) from None
        return memoryview(data).nbytes


def protect(needs_reader: bool) -> None:
    """Lets work go on without a terminal. With `needs_reader`, stdout raises `ReaderLeft`."""
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:  # closed, so the next file opened would get what is printed
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    if sys.stdin is None:
        sys.stdin = io.StringIO()
    if sys.stdout is sys.__stdout__:  # and not a notebook's
        sys.stdout = _wrapped(sys.stdout, _Output(1, needs_reader))
    if sys.stderr is sys.__stderr__:
        sys.stderr = _wrapped(sys.stderr, _Output(2, needs_reader=False))


def _wrapped(before: TextIO | None, output: _Output) -> TextIO:
    encoding = before.encoding if before else "utf-8"
    return io.TextIOWrapper(
        io.BufferedWriter(output), encoding, "backslashreplace", line_buffering=True
    )
