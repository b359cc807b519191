"""What can be proved of an index from what is known of its variables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import assert_never

from slang_inductor.ir.index import Atom, Call, Computed, Index, Term, Var


@dataclass(frozen=True)
class Range:
    """The multiples of `divisor` from `low` to `high`, both included. Zero's divisor is 0."""

    low: int
    high: int
    divisor: int = 1

    @staticmethod
    def exactly(value: int) -> "Range":
        return Range(value, value, abs(value))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def __add__(self, other: "Range") -> "Range":
        divisor = math.gcd(self.divisor, other.divisor)
        return Range(self.low + other.low, self.high + other.high, divisor)

    def __mul__(self, other: "Range") -> "Range":
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return Range(min(corners), max(corners), self.divisor * other.divisor)


Facts = Mapping[str, Range]

EVERY_INDEX = "every index"
"""A fact under this name bounds all indices and their parts, where the sizes' ranges cannot."""

_ANY_INT64 = Range(-(2**63), 2**63 - 1)


def range_of(index: Index, facts: Facts) -> Range:
    return sum((_term_range(term, facts) for term in index.terms), Range.exactly(0))


def peak_magnitude(index: Index, facts: Facts) -> int:
    """Bounds every intermediate result of computing the index."""
    if EVERY_INDEX in facts:
        return facts[EVERY_INDEX].magnitude
    inner = [a for atom in index.atoms() if isinstance(atom, Call) for a in (atom.left, atom.right)]
    return max(
        sum(_term_range(term, facts).magnitude for term in part.terms) for part in (index, *inner)
    )


def _term_range(term: Term, facts: Facts) -> Range:
    atoms, coefficient = term
    result = Range.exactly(coefficient)
    for atom in atoms:
        result *= _atom_range(atom, facts)
    return result


def _atom_range(atom: Atom, facts: Facts) -> Range:
    match atom:
        case Var(name):
            return facts[name]
        case Computed(_, limit):
            return Range(0, max(range_of(limit, facts).high - 1, 0)) if limit else _ANY_INT64
        case Call():
            return _call_range(atom, range_of(atom.left, facts), range_of(atom.right, facts))


def _call_range(call: Call, left: Range, right: Range) -> Range:
    common = math.gcd(left.divisor, right.divisor)
    match call.function:
        case "min":
            return Range(min(left.low, right.low), min(left.high, right.high), common)
        case "max":
            return Range(max(left.low, right.low), max(left.high, right.high), common)
        case "div" | "mod" if right.low < 0:
            bound = max(left.magnitude, right.magnitude)
            return Range(-bound, bound)
        case "div":
            divisors = max(right.low, 1), max(right.high, 1)
            corners = [a // b for a in (left.low, left.high) for b in divisors]
            return Range(min(corners), max(corners))
        case "mod":
            high = max(right.high - 1, 0)
            return Range(0, min(high, left.high) if left.low >= 0 else high, common)
        case _:
            assert_never(call.function)
