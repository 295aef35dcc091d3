"""Prints notices about data, and collects them so that a cached corpus can repeat them."""

import contextlib
import contextvars
from collections.abc import Iterator

from gpt2_jax import errors

_MOST = 50  # a corpus may have thousands of files
_kept: contextvars.ContextVar[tuple[dict[str, str], bool]] = contextvars.ContextVar("notices")


def notice(message: str, topic: str = "") -> None:
    """Reports a message. Inside `kept`, only the first message of each topic is reported."""
    messages, shown = _kept.get(({}, True))
    if (topic or message) in messages or len(messages) > _MOST:
        return
    if len(messages) == _MOST:
        message = "There are more notices about this data, which are not shown."
    messages[topic or message] = message
    if shown:
        errors.notice(message)


@contextlib.contextmanager
def kept(shown: bool) -> Iterator[dict[str, str]]:
    """Collects the notices of a `with` block by topic, and prints them too if `shown`."""
    messages: dict[str, str] = {}
    token = _kept.set((messages, shown))
    try:
        yield messages
    finally:
        _kept.reset(token)
