"""Sets of bytes."""

import bisect
from collections.abc import Iterator


class Intervals:
    """Disjoint half-open intervals, held as one sorted list of their ends."""

    def __init__(self) -> None:
        self._ends: list[int] = []

    def __iter__(self) -> Iterator[range]:
        return map(range, self._ends[::2], self._ends[1::2])

    def add(self, part: range) -> None:
        self._paint(part, inside=True)

    def remove(self, part: range) -> None:
        self._paint(part, inside=False)

    def overlaps(self, part: range) -> bool:
        first = bisect.bisect_right(self._ends, part.start)
        return bool(part) and (first % 2 == 1 or bisect.bisect_left(self._ends, part.stop) > first)

    def _paint(self, part: range, inside: bool) -> None:
        if part:
            low = bisect.bisect_left(self._ends, part.start)
            high = bisect.bisect_right(self._ends, part.stop)
            ends = ((part.start, low), (part.stop, high))
            self._ends[low:high] = [end for end, before in ends if before % 2 != inside]


def hull(first: range, second: range) -> range:
    if not first or not second:
        return first or second
    return range(min(first.start, second.start), max(first.stop, second.stop))


def within(part: range, bounds: range) -> range:
    return range(max(part.start, bounds.start), min(part.stop, bounds.stop))
