"""Inductor's elementwise ops as values of the IR, with every conversion made explicit."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from slang_inductor.codegen.printing.expressions import supports
from slang_inductor.dtypes import from_torch
from slang_inductor.errors import UnsupportedError
from slang_inductor.ir import (
    Builder,
    Constant,
    DType,
    Index,
    IndexValue,
    IsNegative,
    promote,
)

_SYNONYMS = {
    "mul_rn": "mul",
    "div_rn": "truediv",
    "int_truediv": "truediv",
    "mod": "fmod",
    "and_": "bitwise_and",
    "or_": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_ON_BOOLS = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "mul": "bitwise_and",
    "minimum": "bitwise_and",
}
_PREDICATES = {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "signbit"}
_ROUNDINGS = {"floor", "ceil", "trunc", "round"}
# a < b, a <= b, a > b and a >= b as: sign * (a - b) + offset < 0.
_ORDERINGS = {"lt": (1, 0), "le": (1, -1), "gt": (-1, 0), "ge": (-1, -1)}


@dataclass(frozen=True)
class Ref:
    """A value of the IR, as Inductor carries it. Inductor passes plain numbers too."""

    at: int


Traced = Ref | bool | int | float


class ElementwiseHandler:
    """The part of Inductor's `OpsHandler` that does not touch memory."""

    def __init__(self, builder: Builder) -> None:
        self.new = builder

    def __getattr__(self, op: str) -> Callable[..., Ref]:
        if op.startswith("logical_"):
            return functools.partial(self._logical, op.replace("logical", "bitwise"))
        if op.endswith("_to_int"):
            return lambda x, dtype: self.to_dtype(self.apply(op.removesuffix("_to_int"), x), dtype)
        return functools.partial(self.apply, _SYNONYMS.get(op, op))

    def typed(self, operand: Traced, dtype: DType) -> int:
        if not isinstance(operand, Ref):
            return self.new.constant(dtype, operand)
        held = self.new.dtype(operand.at).computed is dtype
        return operand.at if held else self.new.cast(operand.at, dtype)

    def _common_type(self, operands: Sequence[Traced]) -> DType:
        dtypes = [self.new.dtype(each.at) for each in operands if isinstance(each, Ref)]
        if any(isinstance(each, float) for each in operands):
            dtypes.append(DType.FLOAT32)
        return promote(*dtypes) if dtypes else DType.INT64

    def apply(self, op: str, *operands: Traced) -> Ref:
        dtype = self._common_type(operands)
        if op in _ORDERINGS and (difference := self._index_difference(*operands)) is not None:
            sign, offset = _ORDERINGS[op]
            return Ref(self.new.add(IsNegative(difference * sign + offset)))
        if not dtype.is_float:
            if op in _ROUNDINGS:
                return Ref(self.typed(operands[0], dtype))
            if op in ("isnan", "isinf"):
                return self.constant(False, torch.bool)
            if op == "signbit":
                return self.apply("lt", operands[0], 0)
            if dtype is DType.BOOL:
                op = _ON_BOOLS.get(op, op)
                if op in _ORDERINGS or not supports(op, dtype):
                    widened = [Ref(self.typed(each, DType.INT32)) for each in operands]
                    return self.to_dtype(self.apply(op, *widened), torch.bool)
            if not supports(op, dtype):
                dtype = DType.FLOAT32
        if op == "truncdiv" and dtype.is_float:
            return self.apply("trunc", self.apply("truediv", *operands))
        if not supports(op, dtype):
            raise UnsupportedError(f"There is no Slang for Inductor's op {op} on {dtype}.")
        values = [self.typed(each, dtype) for each in operands]
        if dtype.is_integer and op in ("floordiv", "truncdiv", "fmod", "remainder"):
            self.check_divisor(values[1])
        return Ref(self.new.apply(op, *values, dtype=DType.BOOL if op in _PREDICATES else dtype))

    def check_divisor(self, divisor: int) -> None:
        """A combiner has nowhere to report a zero."""

    def _index_difference(self, *operands: Traced) -> Index | None:
        sides = []
        for operand in operands:
            value = self.new.values[operand.at] if isinstance(operand, Ref) else None
            if isinstance(value, IndexValue) and value.dtype in (DType.INT32, DType.INT64):
                sides.append(value.index)
            elif (
                isinstance(value, Constant) and value.dtype.is_integer and abs(value.value) < 2**31
            ):
                sides.append(Index.of(int(value.value)))
            else:
                return None
        return sides[0] - sides[1]

    def _logical(self, op: str, *operands: Traced) -> Ref:
        return Ref(self.new.apply(op, *(self.typed(each, DType.BOOL) for each in operands)))

    def constant(self, value: bool | int | float, dtype: torch.dtype) -> Ref:
        return Ref(self.new.constant(from_torch(dtype), value))

    def to_dtype(self, x: Traced, dtype: torch.dtype, *_: Any, **__: Any) -> Ref:
        return Ref(self.typed(x, from_torch(dtype)))

    def to_dtype_bitcast(self, x: Traced, dtype: torch.dtype, src_dtype: torch.dtype) -> Ref:
        source = self.typed(x, from_torch(src_dtype))
        if from_torch(src_dtype).is_half:  # A constant is still unrounded.
            source = self.new.cast(source, from_torch(src_dtype))
        return Ref(self.new.apply("bitcast", source, dtype=from_torch(dtype)))

    def where(self, condition: Traced, *choices: Traced) -> Ref:
        dtype = self._common_type(choices)
        values = (self.typed(each, dtype) for each in choices)
        return Ref(self.new.apply("where", self.typed(condition, DType.BOOL), *values, dtype=dtype))

    def identity(self, x: Ref) -> Ref:
        return x

    def square(self, x: Ref) -> Ref:
        return self.apply("mul", x, x)

    def reciprocal(self, x: Ref) -> Ref:
        return self.apply("truediv", 1.0, x)

    def relu(self, x: Ref) -> Ref:
        return self.where(self.apply("lt", x, 0), 0, x)

    def fma(self, x: Traced, y: Traced, z: Traced) -> Ref:
        if self._common_type((x, y, z)).is_float:
            return self.apply("fma", x, y, z)
        return self.apply("add", self.apply("mul", x, y), z)

    def fmaximum(self, x: Ref, y: Ref) -> Ref:
        return self.apply("maximum", x, y)

    def frexp(self, x: Ref) -> tuple[Ref, Ref]:
        exponent = self.new.apply("frexp_exponent", x.at, dtype=DType.INT32)
        return self.apply("frexp_mantissa", x), Ref(exponent)

    def ldexp(self, x: Ref, exponent: Ref) -> Ref:
        wide = Ref(self.typed(exponent, DType.INT64))
        clamped = self.typed(
            self.apply("maximum", self.apply("minimum", wide, 4096), -4096), DType.INT32
        )
        return Ref(self.new.apply("ldexp", x.at, clamped, dtype=self.new.dtype(x.at).computed))

    def _draw(self, op: str, dtype: DType, seed: Ref, position: Ref, *bounds: Traced) -> Ref:
        # Inductor asks for an int32 position without knowing that it fits.
        if isinstance(value := self.new.values[position.at], IndexValue):
            position = Ref(self.new.add(IndexValue(DType.INT64, value.index)))
        operands = (self.typed(each, DType.INT64) for each in (seed, position, *bounds))
        return Ref(self.new.apply(op, *operands, dtype=dtype))

    rand = functools.partialmethod(_draw, "rand", DType.FLOAT32)
    randn = functools.partialmethod(_draw, "randn", DType.FLOAT32)
    randint64 = functools.partialmethod(_draw, "randint64", DType.INT64)
