"""Gives each sequence of some examples its place in the rows of a few passes."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple


class Place(NamedTuple):
    example: int
    sequence: int  # of that example
    row: int
    start: int


@dataclasses.dataclass
class _Pass:
    room: list[tuple[int, int]]  # each row's free positions and its number, in order
    places: list[Place] = dataclasses.field(default_factory=list)

    def take(self, example: int, sizes: Sequence[int], length: int) -> bool:
        """Puts each sequence in the fullest row that holds it, or changes nothing."""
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
    """The places in each pass. `sizes` are the lengths of each example's sequences.

    The longest go first, so that the short ones fill the gaps. A new pass begins only when the
    example fits in no earlier one.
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
    """A row for each of an example's `sequences`, in order."""
    each = rows // sequences
    return [
        [
            Place(example, sequence, (example - first) * sequences + sequence, 0)
            for example in range(first, min(first + each, examples))
            for sequence in range(sequences)
        ]
        for first in range(0, examples, each)
    ]
