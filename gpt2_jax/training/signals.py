"""Handles SIGTERM, SIGHUP and interrupts: the first asks for a save, a second stops at once.

A closing terminal may send SIGHUP twice, so that one is never the second.
"""

import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from gpt2_jax.errors import notice

_URGENT = (signal.SIGINT, signal.SIGTERM)
_HANGUP = (signal.SIGHUP,) if hasattr(signal, "SIGHUP") else ()

# Ends the process with an exit code. Only a command gives one; the library never ends it.
Abort = Callable[[int], None]


class Interrupted(KeyboardInterrupt):
    """The loop raises this after a signal, once the run is saved."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.exit_code = 128 + number


@contextlib.contextmanager
def caught(abort: Abort | None) -> Iterator[list[int]]:
    """Yields the list that each signal's number is added to."""
    received: list[int] = []

    def handle(number: int, _: FrameType | None) -> None:
        if received and number in _URGENT:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            hangup = [n for n in _HANGUP if signal.getsignal(n) != signal.SIG_IGN]  # as by nohup
            for number in (*_URGENT, *hangup):
                stack.callback(
                    signal.signal, number, signal.signal(number, handle) or signal.SIG_DFL
                )
            if abort:
                stack.enter_context(_listening(abort))
        yield received


@contextlib.contextmanager
def _listening(abort: Abort) -> Iterator[None]:
    """A Python handler waits until the device or the compiler returns. This thread does not."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def listen() -> None:
        numbers = (byte[0] for byte in iter(lambda: reader.recv(1), b""))
        if any(number in _URGENT + _HANGUP for number in numbers):
            notice("Finishing the update and saving. A second signal stops at once.")
        if second := next((number for number in numbers if number in _URGENT), None):
            notice("Stopped. The same command resumes from the last save.")
            abort(128 + second)

    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    before = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        writer.close()
        thread.join()
        reader.close()
