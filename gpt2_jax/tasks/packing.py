"""Assigns each sequence of some examples to a microbatch, a row and a start in that row."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple


class Place(NamedTuple):
    """Says in which row of a microbatch a sequence lies, and where it starts."""

    example: int
    sequence: int  # its index within the example
    row: int
    start: int


@dataclasses.dataclass
class _Pass:
    room: list[tuple[int, int]]  # (free positions, row number) for each row, sorted
    places: list[Place] = dataclasses.field(default_factory=list)

    def take(self, example: int, sizes: Sequence[int], length: int) -> bool:
        """Puts each sequence in the fullest row that fits it, or places none and returns False."""
        room, places = self.room.copy() if len(sizes) > 1 else self.room, []
        for sequence, size in enumerate(sizes):
            at = bisect.bisect_left(room, (size, 0))
            if at == len(room):
                return False
            free, row = room.pop(at)
            bisect.insort(room, (free - size, row))
            places.append(Place(example, sequence, row, length - free))
        self.room = room
        self.places += places
        return True


def packed(sizes: Sequence[Sequence[int]], rows: int, length: int) -> list[list[Place]]:
    """Packs the examples into few microbatches, and returns the places in each.

    `sizes` are the lengths of each example's sequences. The longest go first, so that the short
    ones fill the gaps. A new microbatch begins only when an example fits in no earlier one.
    """
    passes: list[_Pass] = []
    roomy: list[_Pass] = []
    shortest = min(map(max, sizes), default=0)
    for example in sorted(range(len(sizes)), key=lambda i: -max(sizes[i])):
        taker = next((one for one in roomy if one.take(example, sizes[example], length)), None)
        if taker is None:
            taker = _Pass([(length, row) for row in range(rows)])
            if not taker.take(example, sizes[example], length):
                raise ValueError(f"{sizes[example]} tokens exceed {rows} rows of {length}")
            passes.append(taker)
            roomy.append(taker)
        if taker.room[-1][0] < shortest:
            roomy.remove(taker)
    return [one.places for one in passes]


def unpacked(examples: int, sequences: int, rows: int) -> list[list[Place]]:
    """Returns the places in each microbatch when every sequence has a row of its own, in order."""
    each = rows // sequences
    return [
        [
            Place(example, sequence, (example - first) * sequences + sequence, 0)
            for example in range(first, min(first + each, examples))
            for sequence in range(sequences)
        ]
        for first in range(0, examples, each)
    ]
