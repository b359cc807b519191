"""Turns the arithmetic of sizes, from sympy and from the IR, into a plan's formulas."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import sympy

from slang_inductor.errors import UnsupportedError
from slang_inductor.exported import numbers
from slang_inductor.exported.numbers import Number, bits_of
from slang_inductor.ir import Call, Index, Var

_NEUTRAL = {"add": 0, "mul": 1}
# By the name of the sympy class, which is steadier between torch releases than its module.
_INTEGER_OPS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "div"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    **dict.fromkeys(("Min", "And"), "min"),
    **dict.fromkeys(("Max", "Or"), "max"),
    "Add": "add",
    "Mul": "mul",
}
_REAL_OPS = {
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), "fdiv"),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), "fpow"),
    **dict.fromkeys(("floor", "FloorToInt"), "ffloor"),
    "RoundToInt": "fround",
    "OpaqueUnaryFn_sqrt": "fsqrt",
    "OpaqueUnaryFn_log2": "flog2",
    "Add": "fadd",
    "Mul": "fmul",
}


class Formulas:
    """Each formula is listed once, and constants are folded.

    >>> formulas, n = Formulas(sizes=1), sympy.Symbol("n", integer=True)
    >>> formulas.symbols[n] = "$0"
    >>> formulas.integer(4 * n + 1), formulas.integer(4 * n), formulas.listed
    ('$2', '$1', [['mul', 4, '$0'], ['add', 1, '$1']])
    """

    def __init__(self, sizes: int) -> None:
        self.symbols: dict[sympy.Symbol, Number] = {}
        self._sizes = sizes
        self._known: dict[tuple[Any, ...], str] = {}

    @property
    def listed(self) -> list[list[Any]]:
        return [*map(list, self._known)]

    def apply(self, op: str, *operands: Number) -> Number:
        if all(isinstance(each, int) for each in operands):
            return numbers.OPS[op](*operands)
        if op == "choose" and isinstance(operands[0], int):
            return operands[1] if operands[0] else operands[2]
        if op == "mul" and 0 in operands:
            return 0
        if op in _NEUTRAL and _NEUTRAL[op] in operands:
            return operands[1 - operands.index(_NEUTRAL[op])]
        if (op == "div" and operands[1] == 1) or (op in ("min", "max") and len({*operands}) == 1):
            return operands[0]
        return self._known.setdefault((op, *operands), f"${self._sizes + len(self._known)}")

    def fold(self, op: str, operands: Iterable[Number], empty: Number = 0) -> Number:
        first, *rest = [*operands] or [empty]
        return functools.reduce(functools.partial(self.apply, op), rest, first)

    def all(self, conditions: Iterable[Number]) -> Number:
        return self.fold("mul", conditions, 1)

    def negation(self, condition: Number) -> Number:
        return self.apply("less", condition, 1)

    def rounded_up(self, number: Number, unit: int) -> Number:
        return self.apply("mul", self.apply("div", self.apply("add", number, unit - 1), unit), unit)

    def index(self, index: Index, sizes: Mapping[str, Number]) -> Number:
        def atom(each: object) -> Number:
            if isinstance(each, Call):
                operands = self.index(each.left, sizes), self.index(each.right, sizes)
                return self.apply(each.function, *operands)
            return sizes[each.name] if isinstance(each, Var) else 0

        terms = (self.fold("mul", [factor, *map(atom, atoms)]) for atoms, factor in index.terms)
        return self.fold("add", terms)

    def integer(self, expression: Any) -> Number:
        """A condition is 0 or 1."""
        expression = sympy.sympify(expression)
        kind, operands = type(expression).__name__, expression.args
        if expression in self.symbols:
            return self.symbols[expression]
        if expression.is_Integer or expression in (sympy.true, sympy.false):
            return int(expression) if expression.is_Integer else int(bool(expression))
        if expression.is_Relational:
            return self._relation(expression.rel_op, *operands)
        if kind == "Not":
            return self.negation(self.integer(operands[0]))
        if kind in _INTEGER_OPS and all(
            x.is_Boolean or x.is_Relational or x.is_integer for x in operands
        ):
            return self.fold(_INTEGER_OPS[kind], map(self.integer, operands))
        if kind in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] > 0:
            return self.fold("mul", [self.integer(operands[0])] * int(operands[1]))
        return self.apply("fwhole", self._computed(expression))

    def _relation(self, sign: str, left: Any, right: Any) -> Number:
        are_whole = left.is_integer and right.is_integer
        op, convert = ("less", self.integer) if are_whole else ("fless", self.real)
        orders = [(left, right)] * (sign not in (">", "<=")) + [(right, left)] * (
            sign not in ("<", ">=")
        )
        strict = self.fold("add", (self.apply(op, convert(a), convert(b)) for a, b in orders))
        return strict if sign in ("<", ">", "!=") else self.negation(strict)

    def real(self, expression: Any) -> Number:
        """The bits of a double."""
        expression = sympy.sympify(expression)
        if expression.is_number:
            return bits_of(float(expression))
        if expression.is_Boolean or expression.is_Relational or expression.is_integer:
            return self.apply("real", self.integer(expression))
        return self._computed(expression)

    def _computed(self, expression: Any) -> Number:
        kind, operands = type(expression).__name__, expression.args
        if kind in _REAL_OPS:
            reals = [*map(self.real, operands)]
            op = _REAL_OPS[kind]
            return self.fold(op, reals) if len(reals) > 1 else self.apply(op, *reals)
        match kind:
            case "ToFloat" | "Identity":
                return self.real(operands[0])
            case "TruncToInt" | "TruncToFloat":
                return self.apply("real", self.apply("fwhole", self.real(operands[0])))
            case "ceiling" | "CeilToInt":
                below = self.apply("ffloor", self.real(-operands[0]))
                return self.apply("fmul", below, bits_of(-1))
            case "Min" | "Max" | "Abs":
                first, *others = map(
                    self.real, (*operands, -operands[0]) if kind == "Abs" else operands
                )
                for other in others:
                    ends = (first, other) if kind == "Min" else (other, first)
                    first = self.apply("choose", self.apply("fless", first, other), *ends)
                return first
            case "Piecewise":
                chosen: Number = 0
                for value, condition in reversed(operands):
                    chosen = self.apply("choose", self.integer(condition), self.real(value), chosen)
                return chosen
        raise UnsupportedError(
            f"An exported model cannot compute {expression} from its sizes. Compute that with "
            "tensors, or make the size static."
        )
