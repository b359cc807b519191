"""Rewrites a kernel while it folds what the ranges of its axes decide."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from slang_inductor.ir.bit_fields import bit_field
from slang_inductor.ir.builder import Rewriter
from slang_inductor.ir.dtype import DType
from slang_inductor.ir.index import Atom, Call, Computed, Index, IndexLike, Var, call
from slang_inductor.ir.kernel import Kernel
from slang_inductor.ir.ops import (
    Apply,
    Check,
    Constant,
    Effect,
    IndexValue,
    IsNegative,
    Load,
    Store,
    Value,
)
from slang_inductor.ir.ranges import Facts, Range, range_of

ANY_SIZE = Range(-(2**62), 2**62)
_WHOLE_OPS: dict[str, Callable[[Any, Any], Any]] = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
}


def simplified(index: Index, facts: Facts) -> Index:
    """Takes out of each division what it divides, and what it would round away.

    >>> facts = {"word": Range(0, 99), "byte": Range(0, 3)}
    >>> position = Index.of("word") * 8 + Index.of("byte") * 2 + 1
    >>> [str(simplified(each, facts)) for each in (position // 2, position % 2, position // 32)]
    ['byte + 4*word', '1', 'div(word, 4)']
    """

    def of(atom: Atom) -> IndexLike:
        if not isinstance(atom, Call):
            return atom
        left, right = simplified(atom.left, facts), simplified(atom.right, facts)
        if atom.function in ("div", "mod") and (right.constant or 0) > 0:
            return _divided(left, right.constant or 1, facts)[atom.function == "mod"]
        return call(atom.function, left, right)

    has_calls = any(isinstance(atom, Call) for atoms, _ in index.terms for atom in atoms)
    return _rejoined(index.map_atoms(of)) if has_calls else index


def _split(index: Index, divisor: int) -> tuple[Index, Index]:
    """`a` and `b` of `divisor * a + b`."""
    whole = Index.from_terms(
        (atoms, n // divisor) for atoms, n in index.terms if n % divisor == 0 or not atoms
    )
    return whole, index - whole * divisor


def _divided(index: Index, divisor: int, facts: Facts) -> tuple[Index, Index]:
    whole, rest = _split(index, divisor)
    units = {divisor, *(math.gcd(divisor, n) for atoms, n in rest.terms if atoms)} - {1}
    for unit in sorted(units, reverse=True):
        upper, lower = _split(rest, unit)
        known = range_of(lower, facts)
        if (carry := known.low // unit) == known.high // unit:
            upper += carry
            quotient, remainder = _divided(upper, divisor // unit, facts)
            return whole + quotient, remainder * unit + lower - carry * unit
    match rest.terms:
        case [((Call("div", left, right),), 1)] if (right.constant or 0) > 0:
            return whole + left // (right * divisor), rest % divisor
    return whole + rest // divisor, rest % divisor


def _rejoined(index: Index) -> Index:
    """`d * div(a, d) + mod(a, d)` is `a`."""
    terms = dict(index.terms)
    for atoms, factor in index.terms:
        match atoms:
            case [Call("mod", left, right) as remainder] if right.constant:
                quotient = Call("div", left, right)
                if terms.get((quotient,)) == factor * right.constant:
                    return _rejoined(index + (left - right * quotient - remainder) * factor)
    return index


class Folding(Rewriter):
    """Can copy its source several times, at other points. The copies share their equal values."""

    def __init__(self, source: Kernel, facts: Facts) -> None:
        """`facts` are those of the new kernel's axes and sizes."""
        super().__init__(source)
        self._facts = facts
        self.restart({})

    def restart(self, points: Mapping[str, Index], known: Mapping[int, int] | None = None) -> None:
        """The next copy has these indices in the place of those axes."""

        def replace(atom: Var | Computed) -> IndexLike:
            if isinstance(atom, Var):
                return points.get(atom.name, atom)
            number = self._number(atom.value)
            return atom if number is None else int(number)

        self._reindex = lambda index: simplified(index.substitute(replace), self._facts)
        self.replaced = dict(known or {})

    def add(self, value: Value) -> int:
        folded = self._folded(value)
        return folded if isinstance(folded, int) else super().add(folded)

    def copy_effects(self, effects: Iterable[Effect]) -> None:
        for effect in map(self.translate, effects):
            if isinstance(effect, Store) and (mask := self._number(effect.mask)) is not None:
                self.effects += [dataclasses.replace(effect, mask=None)] if mask else []
            elif not (isinstance(effect, Check) and self._number(effect.condition)):
                self.effects.append(effect)

    def _number(self, at: int | None) -> bool | int | None:
        value = None if at is None else self.values[at]
        is_whole = isinstance(value, Constant) and not value.dtype.is_float
        return value.value if is_whole else None  # type: ignore[union-attr, return-value]

    def _folded(self, value: Value) -> Value | int:
        match value:
            case IndexValue(dtype, index) if index.constant is not None:
                return self.constant(dtype, index.constant)
            case IsNegative(index):
                known = range_of(index, self._facts)
                is_decided = known.high < 0 or known.low >= 0
                return self.constant(DType.BOOL, known.high < 0) if is_decided else value
            case Load(dtype, mask=mask) if (is_present := self._number(mask)) is not None:
                unmasked = dataclasses.replace(value, mask=None)
                return unmasked if is_present else self.constant(dtype, 0)
            case Apply():
                return self._applied(value)
        return value

    def _applied(self, value: Apply) -> Value | int:
        op, operands = value.op, value.operands
        first, *others = numbers = [*map(self._number, operands)]
        if op == "where" and first is not None:
            return operands[1 if first else 2]
        if op == "cast" and first is not None and not value.dtype.is_half:
            return self.constant(value.dtype, first)
        if op in _WHOLE_OPS and None not in numbers:
            return self.constant(value.dtype, _WHOLE_OPS[op](*numbers))
        if op in ("bitwise_and", "bitwise_or") and value.dtype is DType.BOOL:
            for at, number in enumerate(numbers):
                if number is not None:
                    return operands[1 - at if number == (op == "bitwise_and") else at]
        if op == "bitwise_not" and value.dtype is DType.BOOL and first is not None:
            return self.constant(DType.BOOL, not first)
        if op.endswith("_shift") and others == [0]:
            return operands[0]
        if op == "lt" and (limit := others[0]) is not None:
            field = bit_field(self.values, operands[0])
            if field and not field.low < limit <= field.high:
                return self.constant(DType.BOOL, field.high < limit)
        return value


def folded(kernel: Kernel) -> Kernel:
    """For any sizes."""
    return Folding(
        kernel, kernel.with_axes(dict.fromkeys(kernel.sizes, ANY_SIZE))
    ).finish_in_place()
