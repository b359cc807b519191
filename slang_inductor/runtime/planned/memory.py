"""A device's memory: a few large blocks, and allocations within them."""

import weakref
from collections.abc import Callable

import torch

from slang_inductor.runtime.planned.interface import Block

ALIGNMENT = 256
_SMALLEST_BLOCK = 2 << 20
_LARGEST_SPARE = 256 << 20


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


class Pool:
    def __init__(
        self, new_block: Callable[[int], Block], drain: Callable[[], None], limit: int
    ) -> None:
        """`drain` waits until no work uses any block. No block is larger than `limit`."""
        self.blocks: list[Block] = []
        self._new_block, self._drain, self._limit = new_block, drain, limit
        self._lent: dict[weakref.ref[Allocation], tuple[Block, range]] = {}
        self._returned: list[weakref.ref[Allocation]] = []

    @property
    def reserved(self) -> int:
        return sum(block.size for block in self.blocks)

    def allocate(self, size: int) -> Allocation:
        size = aligned(size or 1)
        self._take_back()
        gaps = [(block, gap) for block in self.blocks for gap in block.free if len(gap) >= size]
        block, gap = min(gaps, key=lambda each: len(each[1])) if gaps else self._grow(size)
        part = range(gap.start, gap.start + size)
        block.free.remove(part)
        allocation = Allocation(block, part)
        # It may be dropped on any thread at any time. This callback runs no Python, so unlike
        # `__del__` it cannot be interrupted.
        self._lent[weakref.ref(allocation, self._returned.append)] = block, part
        return allocation

    def recover(self) -> None:
        """Works out afresh what is free, from the allocations that are alive."""
        for block in self.blocks:
            block.free.add(range(block.size))
        for reference, (block, part) in list(self._lent.items()):
            if reference() is None:
                del self._lent[reference]
            else:
                block.free.remove(part)

    def trim(self) -> None:
        """Gives the idle blocks back to the driver."""
        self._take_back()
        self._release([block for block in self.blocks if block.idle])

    def _take_back(self) -> None:
        while self._returned:
            if lent := self._lent.pop(self._returned.pop(), None):
                block, part = lent
                block.free.add(part)

    def _grow(self, size: int) -> tuple[Block, range]:
        if size > self._limit:
            raise torch.OutOfMemoryError(
                f"A buffer needs {size:,} bytes, and this device allocates at most "
                f"{self._limit:,} at once. Use smaller tensors."
            )
        # The new block replaces one that proved too small, so growing shapes leave no trail.
        outgrown = sorted((b for b in self.blocks if b.idle), key=lambda block: block.size)[-1:]
        self._release(outgrown)
        spare = min(max(self.reserved // 8, _SMALLEST_BLOCK), _LARGEST_SPARE)
        block = self._new_block(
            min(max(rounded(size, 8) if outgrown else size, aligned(spare)), self._limit)
        )
        self.blocks.append(block)
        return block, range(block.size)

    def _release(self, blocks: list[Block]) -> None:
        if blocks:
            self._drain()
        for block in blocks:
            self.blocks.remove(block)
            block.destroy()
