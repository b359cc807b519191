"""Packs buffers into a heap, so that those that are never live together share memory."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Heap:
    chunks: tuple[int, ...]
    """The size of each allocation."""
    places: tuple[tuple[int, int], ...]
    """Each buffer's chunk, and its offset there."""
    peak: int
    """No packing can take less."""


def pack(sizes: Sequence[int], lifetimes: Sequence[range], limit: int) -> Heap:
    """No chunk exceeds `limit`, unless one buffer does. Offsets are sums of sizes.

    The largest go first, each into the tightest gap (Pisarchyk and Lee, 2020).
    """
    size = np.array(sizes, np.int64)
    first = np.array([each.start for each in lifetimes], np.int64)
    stop = np.array([each.stop for each in lifetimes], np.int64)
    chunk_of, offset = np.full(len(size), -1), np.zeros(len(size), np.int64)
    chunks: dict[int, int] = {}
    for at in np.lexsort((first - stop, -size)):
        concurrent = (first < stop[at]) & (stop > first[at])
        for chunk in itertools.count():
            rivals = np.flatnonzero(concurrent & (chunk_of == chunk))
            rivals = rivals[np.argsort(offset[rivals], kind="stable")]
            gap_starts = np.maximum.accumulate(np.append(0, offset[rivals] + size[rivals]))
            room = np.append(offset[rivals], max(limit, size[at])) - gap_starts
            if len(gaps := np.flatnonzero(room >= size[at])):
                # The open end comes last, as only it can grow the heap.
                inner = gaps[gaps < len(rivals)]
                best = inner[np.argmin(room[inner])] if len(inner) else gaps[0]
                chunk_of[at], offset[at] = chunk, gap_starts[best]
                chunks[chunk] = max(chunks.get(chunk, 0), int(offset[at] + size[at]))
                break

    places = tuple(zip(chunk_of.tolist(), offset.tolist(), strict=True))
    return Heap(tuple(chunks.values()), places, peak(sizes, lifetimes))


def peak(sizes: Sequence[int], lifetimes: Sequence[range]) -> int:
    """The largest sum of live buffers."""
    changes = sorted(
        change
        for size, steps in zip(sizes, lifetimes, strict=True)
        for change in ((steps.start, size), (steps.stop, -size))
    )
    return max(itertools.accumulate((change for _, change in changes), initial=0))
