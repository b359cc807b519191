"""Guards Inductor's index propagation, which does `arange`'s arithmetic in unbounded integers."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.index_propagation import IndexPropVar
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import bound_sympy

_ARITHMETIC = "add", "sub", "mul", "minimum", "maximum"


def propagate(
    original: Callable[..., Any],
    handler: Any,
    op: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Leaves an op to the kernel unless the symbolic result is what the kernel would compute."""
    operands = [each.value.expr for each in args if isinstance(each, IndexPropVar)]
    if _has_a_symbolic_form(handler, op, operands, args):
        result = original(handler, op, args, kwargs)
        if not operands or not result.is_symbolic or _fits(handler, op, result.value):
            return result
    return handler.fallback(op, args, kwargs)


def _bounds(handler: Any, expression: Any) -> tuple[float, float]:
    found = bound_sympy(sympy.sympify(expression), dict(handler.var_to_range))
    return float(found.lower), float(found.upper)


def _changes_in_a_loop(expression: Any) -> bool:
    sizes = SymT.SIZE, SymT.UNBACKED_INT, SymT.PRECOMPUTED_SIZE
    return not all(symbol_is_type(each, sizes) for each in sympy.sympify(expression).free_symbols)


def _has_a_symbolic_form(
    handler: Any, op: str, operands: Sequence[Any], args: Sequence[Any]
) -> bool:
    if op in _ARITHMETIC and any(isinstance(each, int | float) for each in args):
        return False  # Our own lowerings pass plain numbers, which have no dtype.
    if op == "mul" and all(map(_changes_in_a_loop, operands)):
        return False  # Inductor would merge the loops of (i * j) % n, as if it were constant.
    floats = [each for each in operands if isinstance(each, float)]
    if op in ("minimum", "maximum"):
        return not any(map(math.isnan, floats))
    if op == "to_dtype":
        return bool(args[1].is_floating_point) or all(map(math.isfinite, floats))
    if op == "mod":  # It is C's, which sympy's matches only where no sign is involved.
        return not floats and all(_bounds(handler, each)[0] >= 0 for each in operands)
    return True


def _is_exact(number: float, dtype: torch.dtype) -> bool:
    """Whether a cast to the dtype leaves the number as it is."""
    limits = torch.finfo(dtype)
    if number == 0 or not math.isfinite(number):
        return True
    in_range = limits.smallest_normal <= abs(number) <= limits.max
    return in_range and (math.frexp(number)[0] * 2 / limits.eps).is_integer()


def _fits(handler: Any, op: str, result: Any) -> bool:
    dtype = result.dtype
    if result.is_constant():
        return op != "to_dtype" or not dtype.is_floating_point or _is_exact(result.expr, dtype)
    if dtype is torch.bool or (dtype.is_floating_point and op in ("neg", "mul")):  # Or -0.0.
        return False
    if dtype.is_floating_point:
        high = 2 / torch.finfo(dtype).eps  # Every whole number up to here is exact.
        low = -high
    else:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    lowest, highest = _bounds(handler, result.expr)
    if math.isinf(lowest) or math.isinf(highest):  # It grows with a dynamic size.
        return bool(dtype.itemsize >= 4)
    return low <= lowest and highest <= high
