"""Index expressions: integer polynomials over axes, sizes and a few other atoms."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

IndexFunction = Literal["div", "mod", "min", "max"]

_FUNCTIONS: dict[IndexFunction, Callable[[int, int], int]] = {
    # A zero divisor is the size of an empty axis, whose indices nothing uses.
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Var:
    """An axis of the kernel, or a size that is known only at the call."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Call:
    """`div` and `mod` round down, as in Python."""

    function: IndexFunction
    left: Index
    right: Index

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


@dataclass(frozen=True)
class Computed:
    """An integer value of the kernel. It lies in [0, limit) if there is a limit."""

    value: int
    limit: Index | None = None

    def __str__(self) -> str:
        return f"%{self.value}"


Atom = Var | Call | Computed
Term = tuple[tuple[Atom, ...], int]


@dataclass(frozen=True)
class Index:
    """A sum of terms, each a product of atoms and a coefficient. Equal polynomials are equal.

    >>> str((Index.of("row") * 8 + "column") * 2 - 1)
    '2*column + 16*row - 1'
    """

    terms: tuple[Term, ...] = ()

    @staticmethod
    def of(value: IndexLike) -> Index:
        if isinstance(value, Index):
            return value
        if isinstance(value, int):
            return Index((((), value),) if value else ())
        return Index((((Var(value) if isinstance(value, str) else value,), 1),))

    @staticmethod
    def from_terms(terms: Iterable[Term]) -> Index:
        merged: dict[tuple[Atom, ...], int] = {}
        for atoms, coefficient in terms:
            key = tuple(sorted(atoms, key=str)) if len(atoms) > 1 else atoms
            merged[key] = merged.get(key, 0) + coefficient
        kept = (term for term in merged.items() if term[1])
        return Index(tuple(sorted(kept, key=lambda term: (not term[0], *map(str, term[0])))))

    def __add__(self, other: IndexLike) -> Index:
        return Index.from_terms((*self.terms, *Index.of(other).terms))

    def __sub__(self, other: IndexLike) -> Index:
        return self + Index.of(other) * -1

    def __mul__(self, other: IndexLike) -> Index:
        factor = Index.of(other)
        return Index.from_terms((a + b, m * n) for a, m in self.terms for b, n in factor.terms)

    def __floordiv__(self, other: IndexLike) -> Index:
        return call("div", self, other)

    def __mod__(self, other: IndexLike) -> Index:
        return call("mod", self, other)

    def ceil_div(self, divisor: int) -> Index:
        return (self + (divisor - 1)) // divisor

    @property
    def constant(self) -> int | None:
        """The value, if it depends on nothing."""
        if any(atoms for atoms, _ in self.terms):
            return None
        return sum(coefficient for _, coefficient in self.terms)

    def atoms(self) -> Iterator[Atom]:
        """Every atom, those inside calls too."""
        for atoms, _ in self.terms:
            for atom in atoms:
                yield atom
                if isinstance(atom, Call):
                    yield from atom.left.atoms()
                    yield from atom.right.atoms()

    def names(self) -> set[str]:
        return {atom.name for atom in self.atoms() if isinstance(atom, Var)}

    def computed(self) -> list[int]:
        """The kernel's values that it uses."""
        return [atom.value for atom in self.atoms() if isinstance(atom, Computed)]

    def coefficient(self, name: str) -> Index:
        """What multiplies a variable in the terms that are linear in it."""
        var = Var(name)
        return Index.from_terms(
            (tuple(atom for atom in atoms if atom != var), coefficient)
            for atoms, coefficient in self.terms
            if atoms.count(var) == 1
        )

    def map_atoms(self, replace: Callable[[Atom], IndexLike]) -> Index:
        """Replaces the outermost atoms."""
        return total(product(map(replace, atoms)) * factor for atoms, factor in self.terms)

    def substitute(self, replace: Callable[[Var | Computed], IndexLike]) -> Index:
        """Replaces the innermost atoms."""
        return self.map_atoms(
            lambda atom: (
                call(atom.function, atom.left.substitute(replace), atom.right.substitute(replace))
                if isinstance(atom, Call)
                else replace(atom)
            )
        )

    def evaluate(self, variables: Mapping[str, int]) -> int:
        """Computed values count as zero."""

        def value(atom: Atom) -> int:
            if isinstance(atom, Call):
                operands = atom.left.evaluate(variables), atom.right.evaluate(variables)
                return _FUNCTIONS[atom.function](*operands)
            return variables[atom.name] if isinstance(atom, Var) else 0

        return sum(math.prod(map(value, atoms), start=factor) for atoms, factor in self.terms)

    def evaluator(self, names: Sequence[str]) -> Callable[..., int]:
        """`evaluate` as a function of those variables, which is many times faster.

        >>> (Index.of("rows") * "width").ceil_div(8).evaluator(["rows", "width"])(3, 5)
        2
        """

        def show(atom: Atom) -> str:
            if isinstance(atom, Call):
                return f"{atom.function}({text(atom.left)}, {text(atom.right)})"
            return f"_{names.index(atom.name)}" if isinstance(atom, Var) else "0"

        def text(index: Index) -> str:
            return index.format(show, str, "*")

        parameters = ", ".join(f"_{at}" for at in range(len(names)))
        return eval(f"lambda {parameters}: {text(self)}", dict(_FUNCTIONS.items()))

    def format(self, show: Callable[[Atom], str], number: Callable[[int], str], times: str) -> str:
        text = ""
        for atoms, coefficient in self.terms:
            factors = [number(abs(coefficient))] if abs(coefficient) != 1 or not atoms else []
            sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
            text += sign + times.join([*factors, *map(show, atoms)])
        return text or number(0)

    def __str__(self) -> str:
        return self.format(str, str, "*")


IndexLike = Index | Atom | int | str


def total(parts: Iterable[IndexLike]) -> Index:
    return Index.from_terms(term for part in parts for term in Index.of(part).terms)


def product(factors: Iterable[IndexLike]) -> Index:
    result = Index.of(1)
    for factor in factors:
        result = operator.mul(result, factor)
    return result


def call(function: IndexFunction, left: IndexLike, right: IndexLike) -> Index:
    """Applies a function, folding what constants allow."""
    left, right = Index.of(left), Index.of(right)
    divisor = right.constant
    if left.constant is not None and divisor is not None:
        return Index.of(_FUNCTIONS[function](left.constant, divisor))
    if function in ("div", "mod") and divisor and not any(n % divisor for _, n in left.terms):
        scaled = Index(tuple((atoms, factor // divisor) for atoms, factor in left.terms))
        return scaled if function == "div" else Index()
    return Index.of(Call(function, left, right))
