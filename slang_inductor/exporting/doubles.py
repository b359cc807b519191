"""Moves arithmetic on sizes, such as `1 / sqrt(length)`, from a kernel to the plan.

Torch does it in float64, which many GPUs lack.
"""

import operator
from collections.abc import Callable
from typing import Any

import sympy
from torch.utils._sympy.functions import FloatPow, FloatTrueDiv, ToFloat

from slang_inductor.exporting.launches import KernelLaunch
from slang_inductor.ir import Apply, Call, Constant, DType, IndexValue, Rewriter, Scalar, dtype_of

_OPS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "truediv": FloatTrueDiv,
    "pow": FloatPow,
    "reciprocal": lambda x: FloatTrueDiv(sympy.Float(1), x),
    "sqrt": lambda x: FloatPow(x, sympy.Float(0.5)),
    "rsqrt": lambda x: FloatPow(x, sympy.Float(-0.5)),
    "cast": lambda x: ToFloat(x) if x.is_integer else x,
}


def on_the_host(launch: KernelLaunch) -> KernelLaunch:
    kernel, new = launch.kernel, Rewriter(launch.kernel)
    sizes = dict(zip(kernel.sizes, launch.sizes, strict=True))
    scalars = dict(zip((each.name for each in kernel.scalars), launch.scalars, strict=True))
    known: dict[int, Any] = {}
    for at, value in enumerate(kernel.values):
        match value:
            case Constant(DType.FLOAT64, number) if abs(number) < float("inf"):
                known[at] = sympy.Float(number)
            case Scalar(DType.FLOAT64, name):
                known[at] = _OPS["cast"](scalars[name])
            case IndexValue(DType.FLOAT64 | DType.INT64 as dtype, index):
                is_polynomial = not any(isinstance(each, Call) for each in index.atoms())
                if is_polynomial and not index.computed() and index.names() <= sizes.keys():
                    whole = sympy.sympify(index.evaluate(sizes))
                    known[at] = ToFloat(whole) if dtype.is_float else whole
            case Apply(dtype, op, operands) if op in _OPS and known.keys() >= {*operands}:
                given = [known[each] for each in operands]
                if dtype is DType.FLOAT64:
                    known[at] = _OPS[op](*given)
                elif (
                    op == "cast"
                    and dtype.is_float
                    and dtype_of(kernel.values[operands[0]]) is DType.FLOAT64
                ):
                    scalars[name := f"scalar{len(scalars)}"] = given[0]
                    new.replaced[at] = new.cast(new.add(Scalar(DType.FLOAT32, name)), dtype)
    if not new.replaced:
        return launch
    moved, operands_by_name = (
        new.finish_in_place(),
        dict(zip(kernel.buffers, launch.operands, strict=True)),
    )
    return KernelLaunch(
        moved,
        tuple(operands_by_name[name] for name in moved.buffers),
        tuple(sizes[name] for name in moved.sizes),
        tuple(scalars[each.name] for each in moved.scalars),
    )
