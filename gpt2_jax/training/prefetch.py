"""Prepares batches in a thread, while the devices work on earlier ones."""

import collections
import concurrent.futures
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")

_AHEAD = 2


def prefetched(draw: Callable[[int], T], steps: Iterable[int]) -> Generator[T, None, None]:
    """`draw` of each step, in order."""
    with concurrent.futures.ThreadPoolExecutor(1) as worker:
        ahead: collections.deque[concurrent.futures.Future[T]] = collections.deque()
        for step in steps:
            ahead.append(worker.submit(draw, step))
            if len(ahead) > _AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
