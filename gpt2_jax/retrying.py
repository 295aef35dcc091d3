"""Tries a call again after a failure that may pass."""

import time
from collections.abc import Callable, Iterable

from gpt2_jax.aliases import T


def retried(
    call: Callable[[], T],
    pauses: Iterable[float],
    pause_for: Callable[[Exception, float], float | None],
) -> T:
    """Returns the result of `call`, which gets one more try after each of `pauses`.

    `pause_for(error, pause)` gives the seconds to wait, or None to raise that error at once.
    """
    for usual in pauses:
        try:
            return call()
        except Exception as error:
            if (pause := pause_for(error, usual)) is None:
                raise
        time.sleep(pause)
    return call()
