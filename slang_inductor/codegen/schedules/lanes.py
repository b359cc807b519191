"""How indices and values change across the neighbouring elements that one thread touches."""

import math
from collections.abc import Container

from slang_inductor.ir import (
    Algorithm,
    Call,
    Computed,
    Facts,
    Index,
    Indexed,
    IsNegative,
    Kernel,
    Load,
    Range,
    Reduce,
    Scan,
    Store,
    Var,
    range_of,
)
from slang_inductor.ir.index import Atom

WIDEST_ACCESS = 16  # bytes


class Lanes:
    """`count` lanes along `coordinate`.

    The first lane is at a multiple of `count`, or, given `aligned`, where that index is one.

    Four lanes along r, in rows of 8, step by one through a row and stay within one of its halves:

    >>> facts = {"x": Range(0, 9), "r": Range(0, 7)}
    >>> lanes = Lanes(Kernel("k", (), (), (), ()), facts, "r", 4)
    >>> element = Index.of("x") * 8 + "r"
    >>> lanes.step(element), lanes.is_run(element, 4), lanes.step(Index.of("r") // 4)
    (1, True, 0)
    >>> lanes.is_run(element + 1, 4)  # Consecutive, but not aligned.
    False
    """

    def __init__(
        self,
        kernel: Kernel,
        facts: Facts,
        coordinate: str,
        count: int,
        aligned: Index | None = None,
    ) -> None:
        self.count = count
        self.coordinate = coordinate
        self._aligned = aligned
        known = facts[coordinate]
        self._facts = {**facts, coordinate: Range(known.low, known.high, 1 if aligned else count)}
        self.varying: set[int] = set()
        if count == 1:
            return
        for at, value in enumerate(kernel.values):
            if isinstance(value, Reduce):
                varies = coordinate != "r"
            elif isinstance(value, IsNegative):
                varies = not self._keeps_sign(value.index)
            else:
                varies = isinstance(value, Scan | Algorithm)
                varies |= not self.varying.isdisjoint(value.inputs())
                varies |= isinstance(value, Indexed) and self.step(value.index) != 0
            if varies:
                self.varying.add(at)

    def step(self, index: Index) -> int | None:
        """By how much the index grows from each lane to the next, if by a known constant."""
        total = 0
        for atoms, coefficient in index.terms:
            steps = [self.atom_step(atom) for atom in atoms]
            if all(step == 0 for step in steps):
                continue
            if len(steps) > 1 or steps[0] is None:
                return None
            total += coefficient * steps[0]
        return total

    def atom_step(self, atom: Atom) -> int | None:
        match atom:
            case Var(name):
                return int(name == self.coordinate and self.count > 1)
            case Computed(value):
                return None if value in self.varying else 0
            case Call(function, left, right):
                if self.step(right) != 0:
                    return None
                if self.step(left) == 0:
                    return 0
                # An aligned run cannot straddle a multiple of a multiple of its length.
                within = self.is_run(left, self.count) and self.divides(self.count, right)
                if within and range_of(right, self._facts).low >= 0:
                    return {"div": 0, "mod": 1}.get(function)
                return None

    def is_run(self, index: Index, alignment: int) -> bool:
        """Whether the lanes are consecutive, from a multiple of `alignment`."""
        if self.step(index) != 1:
            return False
        return self.divides(alignment, index - self._aligned if self._aligned else index)

    def is_wide(self, access: Load | Store, misaligned: Container[str]) -> bool:
        """Whether one aligned access, or a few of the widest, serve all lanes."""
        if isinstance(access, Load) and access.span > 1:
            return True
        if access.buffer in misaligned or access.mask in self.varying:
            return False
        return self.is_run(access.index, min(self.count, WIDEST_ACCESS // access.dtype.itemsize))

    def divides(self, divisor: int, index: Index) -> bool:
        return math.gcd(divisor, range_of(index, self._facts).divisor) == divisor

    def _keeps_sign(self, index: Index) -> bool:
        rising, falling = index, index * -1 - 1
        runs = (self.is_run(side, self.count) for side in (rising, falling))
        return self.step(index) == 0 or any(runs)
