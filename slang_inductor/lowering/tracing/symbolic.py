"""Inductor's sympy expressions as indices and values of the IR."""

import functools
from collections.abc import Mapping

import sympy
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Identity

from slang_inductor.errors import UnsupportedError
from slang_inductor.ir import Builder, Computed, DType, Index, IndexValue, IsNegative, Scalar
from slang_inductor.ir.index import call, product, total

# By the name of the sympy class, which is steadier between torch releases than its module.
_INDEX_FUNCTIONS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "div"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    "Min": "min",
    "Max": "max",
}
_FLOAT_OPS = {
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), "truediv"),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), "pow"),
    **dict.fromkeys(("floor", "FloorToInt"), "floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "ceil"),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), "trunc"),
    "RoundToInt": "round",
    "Add": "add",
    "Mul": "mul",
    "Min": "minimum",
    "Max": "maximum",
    "Abs": "abs",
}


class Symbols:
    """Whatever needs no axis and is no polynomial becomes a parameter, for the host to compute."""

    def __init__(self, builder: Builder, axes: Mapping[sympy.Symbol, sympy.Expr]) -> None:
        self._builder = builder
        self._axes = dict(axes)
        self._computed: dict[sympy.Symbol, Computed | Index] = {}
        self._sizes: dict[sympy.Expr, str] = {}
        self._scalars: dict[tuple[object, DType], str] = {}

    @property
    def sizes(self) -> dict[str, sympy.Expr]:
        return {name: expression for expression, name in self._sizes.items()}

    @property
    def scalars(self) -> dict[str, sympy.Basic | str]:
        """Each is an expression, or the name of a CPU tensor with one element."""
        return {name: source for (source, _), name in self._scalars.items()}

    def scalar(self, source: sympy.Basic | str, dtype: DType) -> int:
        name = self._scalars.setdefault((source, dtype), f"scalar{len(self._scalars)}")
        return self._builder.add(Scalar(dtype.computed, name))

    def stand_in(self, atom: Computed | Index) -> sympy.Symbol:
        symbol = sympy.Symbol(f"tmp{len(self._computed)}", integer=True, nonnegative=True)
        self._computed[symbol] = atom
        return symbol

    def index(self, expression: sympy.Expr | int) -> Index:
        return self._index(self._simplified(expression))

    def value(self, expression: sympy.Basic | int | float, dtype: DType) -> int:
        return self._value(self._simplified(expression), dtype)

    def _simplified(self, expression: sympy.Basic | int | float) -> sympy.Basic:
        sizevars = V.graph.sizevars
        expression = sympy.sympify(expression)
        if not isinstance(expression, sympy.Expr):
            return expression
        expression = sizevars.remove_precomputed_replacements(expression)
        if expression.has(sympy.Function) and expression.is_integer:
            return sizevars.simplify_with_ranges(expression, self._axes)
        return sizevars.simplify(expression)

    def _is_uniform(self, expression: sympy.Basic) -> bool:
        return expression.free_symbols.isdisjoint([*self._axes, *self._computed])

    def _index(self, expression: sympy.Expr) -> Index:
        kind, operands = type(expression).__name__, expression.args
        if expression.is_Integer:
            return Index.of(int(expression))
        if expression in self._axes:
            return Index.of(expression.name)
        if expression in self._computed:
            return Index.of(self._computed[expression])
        if kind in ("Add", "Mul", "Identity") and all(each.is_integer for each in operands):
            return (total if kind == "Add" else product)(map(self._index, operands))
        if kind == "Pow" and operands[1].is_Integer and operands[1] > 0:
            return product([self._index(operands[0])] * int(operands[1]))
        if self._is_uniform(expression) and expression.has(Identity):  # It blocks evaluation.
            return self._index(expression.replace(Identity, lambda inner: inner))
        if self._is_uniform(expression):
            return Index.of(self._sizes.setdefault(expression, f"size{len(self._sizes)}"))
        if kind == "ModularIndexing":
            position, divisor, modulus = map(self._index, operands)
            return position // divisor % modulus
        if kind in _INDEX_FUNCTIONS:
            function = functools.partial(call, _INDEX_FUNCTIONS[kind])  # type: ignore[arg-type]
            return functools.reduce(function, map(self._index, operands))
        if kind == "Abs":
            return call("max", self._index(operands[0]), self._index(-operands[0]))
        return Index.of(Computed(self._compute(expression, DType.INT64)))

    def _value(self, expression: sympy.Basic, dtype: DType) -> int:
        new = self._builder
        if expression in (sympy.true, sympy.false):
            return new.constant(dtype, bool(expression))
        if expression.is_number:
            return new.constant(dtype, (int if expression.is_Integer else float)(expression))
        if getattr(expression, "is_integer", False):
            return new.add(IndexValue(dtype.computed, self._index(expression)))
        if self._is_uniform(expression) and (dtype.is_float or dtype is DType.BOOL):
            return self.scalar(expression, dtype)
        return self._compute(expression, dtype)

    def _compute(self, expression: sympy.Basic, dtype: DType) -> int:
        new = self._builder
        kind, operands = type(expression).__name__, expression.args
        if kind in ("ToFloat", "Identity"):
            return self._value(operands[0], dtype)
        if kind == "Where":
            choices = (self._value(each, dtype) for each in operands[1:])
            return new.apply("where", self._value(operands[0], DType.BOOL), *choices)
        if kind in ("StrictLessThan", "LessThan", "StrictGreaterThan", "GreaterThan"):
            difference = self._index(expression.lts - expression.gts)
            return new.cast(new.add(IsNegative(difference - int("Strict" not in kind))), dtype)
        if self._is_uniform(expression):
            return new.cast(self.scalar(expression, DType.FLOAT64), dtype)
        if kind not in _FLOAT_OPS:
            raise UnsupportedError(f"There is no Slang for the index expression {expression}.")
        real = dtype.computed if dtype.is_float else DType.FLOAT64
        values = [self._value(each, real) for each in operands]
        apply = functools.partial(new.apply, _FLOAT_OPS[kind])
        result = functools.reduce(apply, values) if len(values) > 1 else apply(*values)
        return new.cast(result, dtype.computed)
