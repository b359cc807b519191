"""A plan's numbers, which may depend on the sizes. `runner/si_plan.c` computes the same.

A number is an integer, or "$n" for the n-th value. The sizes are the first values, and each formula
adds one. A value is 64 bits, which the ops whose names start with "f" take for a double.

>>> formulas = [["mul", "$0", 4], ["max", "$1", 16]]
>>> values_of([7], formulas)
[7, 28, 28]
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

Number = int | str


def bits_of(real: float) -> int:
    return int(struct.unpack("q", struct.pack("d", real))[0])


def _real(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def _on_reals(function: Callable[..., float]) -> Callable[..., int]:
    def apply(*operands: int) -> int:
        try:
            return bits_of(function(*map(_real, operands)))
        except (ArithmeticError, ValueError):
            return bits_of(math.nan)

    return apply


def _single(bits: int) -> int:
    return int(struct.unpack("I", struct.pack("f", _real(bits)))[0])


OPS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "less": lambda a, b: int(a < b),
    "choose": lambda condition, a, b: a if condition else b,
    "real": bits_of,
    "fadd": _on_reals(operator.add),
    "fmul": _on_reals(operator.mul),
    "fdiv": _on_reals(operator.truediv),
    "fpow": _on_reals(math.pow),
    "fsqrt": _on_reals(math.sqrt),
    "flog2": _on_reals(math.log2),
    "ffloor": _on_reals(math.floor),
    "fround": _on_reals(round),
    "fless": lambda a, b: int(_real(a) < _real(b)),
    "fwhole": lambda a: int(_real(a)) if abs(_real(a)) < 2**63 else 0,
    "fsingle": _single,
}


def value(number: Number, values: Sequence[int]) -> int:
    return number if isinstance(number, int) else values[int(number[1:])]


def values_of(sizes: Sequence[int], formulas: Sequence[Sequence[Any]]) -> list[int]:
    values = [*sizes]
    for op, *operands in formulas:
        values.append(OPS[op](*[value(each, values) for each in operands]))
    return values
