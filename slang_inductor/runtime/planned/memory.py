"""A device's memory: a few large blocks, and allocations within them."""

import bisect
import collections
import heapq
import itertools
import weakref
from collections.abc import Callable

import torch

from slang_inductor.runtime.planned.interface import Block

ALIGNMENT = 256
_SMALLEST_BLOCK = 2 << 20
_LARGEST_SPARE = 256 << 20
# A position names a block in its high bits and a byte in its low ones, so blocks never touch.
_OFFSET_BITS = 48
SMALL_BYTES = 1 << 20


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def rounded(size: int, steps: int) -> int:
    """Rounds up to one of `steps` sizes in each octave, so that near sizes become one.

    >>> rounded(33_000, steps=8), rounded(36_000, steps=8)
    (36864, 36864)
    """
    return aligned(size + -size % max((1 << size.bit_length()) // (2 * steps), 1))


class Allocation:
    """Goes back to its pool when dropped. Later submits are ordered after those that used it."""

    __slots__ = ("__weakref__", "address", "block", "part", "pointer")

    def __init__(self, block: Block, part: range) -> None:
        self.block, self.part = block, part
        self.address = block.address + part.start
        self.pointer = block.pointer and block.pointer + part.start


class _Gaps:
    """Free ranges of positions. Neighbours merge, and the smallest that fits is taken first.

    >>> gaps = _Gaps()
    >>> gaps.add(0, 8), gaps.add(20, 4), gaps.add(8, 2)
    (None, None, None)
    >>> gaps.take(3), gaps.take(10), gaps.take(2)
    (20, 0, None)
    """

    def __init__(self) -> None:
        self.size_from: dict[int, int] = {}
        self._start_before: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []

    def add(self, start: int, size: int) -> None:
        if start + size in self.size_from:
            size += self.remove(start + size)
        if start in self._start_before:
            start = self._start_before[start]
            size += self.remove(start)
        self.size_from[start], self._start_before[start + size] = size, start
        bisect.insort(self._by_size, (size, start))

    def remove(self, start: int) -> int:
        """Returns its size."""
        size = self.size_from.pop(start)
        del self._start_before[start + size]
        del self._by_size[bisect.bisect_left(self._by_size, (size, start))]
        return size

    def take(self, size: int) -> int | None:
        at = bisect.bisect_left(self._by_size, (size, 0))
        if at == len(self._by_size):
            return None
        start = self._by_size[at][1]
        if rest := self.remove(start) - size:
            self.add(start + size, rest)
        return start


class Pool:
    def __init__(
        self, new_block: Callable[[int], Block], drain: Callable[[], None], limit: int
    ) -> None:
        """`drain` waits until no work uses any block. No block is larger than `limit`."""
        self._new_block, self._drain, self._limit = new_block, drain, limit
        self._blocks: dict[int, Block] = {}
        self._block_numbers = itertools.count()
        self._gaps = _Gaps()
        # Small ranges wait here for another request of their size, which spares merging them.
        # The lowest goes first, so that like calls get like places.
        self._spares: dict[int, list[int]] = collections.defaultdict(list)
        self._lent: dict[weakref.ref[Allocation], tuple[int, int]] = {}
        self._returned: list[weakref.ref[Allocation]] = []
        self.allocated = 0
        """The bytes that are lent, as of the last `take_back`."""

    @property
    def blocks(self) -> list[Block]:
        return [*self._blocks.values()]

    @property
    def reserved(self) -> int:
        return sum(block.size for block in self.blocks)

    def allocate(self, size: int) -> Allocation:
        size = aligned(size or 1)
        self.take_back()
        position = heapq.heappop(spares) if (spares := self._spares.get(size)) else self._find(size)
        number, offset = divmod(position, 1 << _OFFSET_BITS)
        allocation = Allocation(self._blocks[number], range(offset, offset + size))
        # It may be dropped on any thread at any time. This callback runs no Python, so unlike
        # `__del__` it cannot be interrupted.
        self._lent[weakref.ref(allocation, self._returned.append)] = position, size
        self.allocated += size
        return allocation

    def _find(self, size: int) -> int:
        while (position := self._gaps.take(size)) is None:
            if self._spares:
                self._merge_spares()
            else:
                self._grow(size)
        return position

    def _merge_spares(self) -> None:
        while self._spares:
            size, positions = self._spares.popitem()
            for position in positions:
                self._gaps.add(position, size)

    def take_back(self) -> None:
        while self._returned:
            if lent := self._lent.pop(self._returned.pop(), None):
                position, size = lent
                self.allocated -= size
                if size < SMALL_BYTES:
                    heapq.heappush(self._spares[size], position)
                else:
                    self._gaps.add(position, size)

    def recover(self) -> None:
        """Works out afresh what is free, from the allocations that are alive."""
        self._lent = {ref: lent for ref, lent in self._lent.items() if ref() is not None}
        self.allocated = sum(size for _, size in self._lent.values())
        starts = [number << _OFFSET_BITS for number in self._blocks]
        stops = [start + block.size for start, block in zip(starts, self.blocks, strict=True)]
        for position, size in self._lent.values():
            stops.append(position)
            starts.append(position + size)
        self._gaps = _Gaps()
        self._spares.clear()
        for start, stop in zip(sorted(starts), sorted(stops), strict=True):
            if start < stop:
                self._gaps.add(start, stop - start)

    def trim(self) -> None:
        """Gives the idle blocks back to the driver."""
        self.take_back()
        self._merge_spares()
        self._release(self._idle())

    def _idle(self) -> list[int]:
        """The numbers of the blocks with no allocation, from the smallest."""
        free, blocks = self._gaps.size_from, self._blocks
        idle = (n for n, block in blocks.items() if free.get(n << _OFFSET_BITS) == block.size)
        return sorted(idle, key=lambda number: blocks[number].size)

    def _grow(self, size: int) -> None:
        if size > self._limit:
            raise torch.OutOfMemoryError(
                f"A buffer needs {size:,} bytes, and this device allocates at most "
                f"{self._limit:,} at once. Use smaller tensors."
            )
        # The new block replaces one that proved too small, so growing shapes leave no trail.
        outgrown = self._idle()[-1:]
        self._release(outgrown)
        spare = min(max(self.reserved // 8, _SMALLEST_BLOCK), _LARGEST_SPARE)
        wanted = min(max(rounded(size, 8) if outgrown else size, aligned(spare)), self._limit)
        number = next(self._block_numbers)
        self._blocks[number] = self._new_block(wanted)
        self._gaps.add(number << _OFFSET_BITS, wanted)

    def _release(self, numbers: list[int]) -> None:
        if numbers:
            self._drain()
        for number in numbers:
            self._gaps.remove(number << _OFFSET_BITS)
            self._blocks.pop(number).destroy()
