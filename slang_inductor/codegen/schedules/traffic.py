"""How a kernel moves through memory, which is what its schedule should follow."""

import math
from dataclasses import dataclass

from slang_inductor.ir import Facts, Kernel, Store, range_of


@dataclass(frozen=True)
class Stream:
    """One load or store."""

    itemsize: int
    bytes: int
    strides: dict[str, int]
    """In elements, between the first two points of each axis."""
    is_store: bool


class Traffic:
    """Sizes that are not known count as their upper bounds."""

    def __init__(self, kernel: Kernel, sizes: Facts) -> None:
        self.kernel = kernel
        self.sizes = sizes
        self.extents = {a.name: max(range_of(a.size, sizes).high, 1) for a in kernel.axes}
        origin = {name: known.high for name, known in sizes.items()} | dict.fromkeys(
            self.extents, 0
        )
        self.streams = []
        for access in kernel.accesses:
            axes = access.index.names() & self.extents.keys()
            axes = axes.union(*(kernel.dependence[used] for used in access.index.computed()))
            start = access.index.evaluate(origin)
            strides = {n: abs(access.index.evaluate(origin | {n: 1}) - start) for n in self.extents}
            size = access.dtype.itemsize
            moved = size * math.prod(self.extents[name] for name in axes)
            self.streams.append(Stream(size, moved, strides, isinstance(access, Store)))
        elements = [stream.bytes // stream.itemsize for stream in self.streams]
        most = max(elements, default=0)
        # The streams that matter. The others are broadcast, and stay in the cache.
        self.heavy = [s for s, n in zip(self.streams, elements, strict=True) if 2 * n > most]

    def extent(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.extents[name] for name in axes)

    def divisor(self, axis: str) -> int:
        """A number known to divide the axis's size."""
        size = next(each.size for each in self.kernel.axes if each.name == axis)
        return range_of(size, self.sizes).divisor

    def contiguous_bytes(self, axis: str) -> int:
        return sum(stream.bytes for stream in self.streams if stream.strides[axis] == 1)

    def by_stride(self, axes: tuple[str, ...], innermost: str | None = None) -> tuple[str, ...]:
        """Orders axes as the heaviest stream lays them out, outermost first."""
        heaviest = max(self.streams, key=lambda s: (s.bytes, s.is_store), default=None)
        strides = heaviest.strides if heaviest else dict.fromkeys(axes, 0)
        return tuple(sorted(axes, key=lambda n: (n == innermost, -(strides[n] or math.inf))))
