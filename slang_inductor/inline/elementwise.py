"""The Slang for each elementwise op. A name that Slang lacks is in `shaders/inline.slang`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slang_inductor.inline.operation import Operation, Term
from slang_inductor.inline.quantities import Elements, Fixed, Kind, NoSlang, kind_of

_FUNCTIONS = """sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh exp exp2 log log2 log10
    sqrt rsqrt fmod lerp erf expm1 log1p relu sigmoid silu mish hardswish
    hardsigmoid"""
_OF_FLOATS = {
    **{name: name for name in _FUNCTIONS.split()},
    "abs": "absolute",
    **{name: f"no_diff {name}" for name in ("floor", "ceil", "trunc", "isnan", "isinf")},
    "round": "no_diff rint",
    "sign": "signum",
    "sgn": "signum",
    "tanh": "safeTanh",
    "minimum": "lesser",
    "maximum": "greater",
    "remainder": "modulo",
    "log_sigmoid_forward": "logSigmoid",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {"and": "and({0}, {1})", "or": "or({0}, {1})", "xor": "{0} != {1}", "not": "!{0}"}


def _bits(*bounds: float) -> float:
    return 2 * max(bounds) + 1


# For each op on integers: its Slang, its result's bound, and whether it may wrap around.
_OF_INTEGERS: dict[str, tuple[str, Callable[..., float], bool]] = {
    "add": ("{0} + {1}", lambda a, b: a + b, True),
    "sub": ("{0} - {1}", lambda a, b: a + b, True),
    "mul": ("{0} * {1}", lambda a, b: a * b, True),
    "neg": ("-{0}", abs, True),
    "bitwise_and": ("{0} & {1}", _bits, True),
    "bitwise_or": ("{0} | {1}", _bits, True),
    "bitwise_xor": ("{0} ^ {1}", _bits, True),
    "bitwise_not": ("~{0}", _bits, True),
    "bitwise_right_shift": ("{0} >> {1}", lambda a, _: a, False),
    "abs": ("abs({0})", abs, False),
    "minimum": ("min({0}, {1})", max, False),
    "maximum": ("max({0}, {1})", max, False),
    "remainder": ("wholeModulo({0}, {1})", lambda _, b: b, False),
    "floor_divide": ("floorDivide({0}, {1})", lambda a, _: a, False),
    "trunc_divide": ("{0} / {1}", lambda a, _: a, False),
}
_OPERATORS = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"}
_OPERATORS |= {"neg": "-{0}", "reciprocal": "1.0 / {0}"}


def _constant(term: Elements) -> float | None:
    """Its value, if all of its elements have the same one for ever."""
    if not isinstance(term.of, Fixed) or term.of.sources:
        return None
    values = term.of.values.flatten()[term.positions].unique()
    return values.item() if len(values) == 1 else None


def _function(at: Operation, name: str, *terms: Term, kind: Kind = "float") -> Elements:
    slots = ", ".join(f"{{{number}}}" for number in range(len(terms)))
    return at.apply(f"{name}({slots})", kind, *(at.term(each, "float") for each in terms))


def arithmetic(name: str, at: Operation, *terms: Term) -> Elements:
    if at.kind == "bool" and name in ("isnan", "isinf"):
        return _function(at, _OF_FLOATS[name], *terms, kind="bool")
    operands = [at.term(each, at.kind) for each in terms]
    if at.kind == "bool":
        name = {"add": "or", "mul": "and"}.get(name, name.removeprefix("bitwise_"))
        if name in _LOGIC:
            return at.apply(_LOGIC[name], "bool", *operands)
    elif at.kind != "float":
        return _of_integers(at, name, *operands)
    elif name in _OPERATORS:
        return at.apply(_OPERATORS[name], "float", *operands)
    elif name in ("floor_divide", "trunc_divide"):
        return arithmetic(name.removesuffix("_divide"), at, arithmetic("div", at, *operands))
    elif name in _OF_FLOATS:
        return _function(at, _OF_FLOATS[name], *operands)
    raise NoSlang(f"there is no Slang for it on {at.results[0].dtype}")


def _of_integers(at: Operation, name: str, *operands: Elements) -> Elements:
    number = _constant(operands[-1])
    if name == "remainder" and number and number > 0 and int(number).bit_count() == 1:
        name, number = "bitwise_and", number - 1
        operands = operands[0], at.term(number, at.kind)
    if name == "bitwise_left_shift" and number is not None:
        name, operands = "mul", (operands[0], at.term(1 << int(number), at.kind))
    if name not in _OF_INTEGERS:
        raise NoSlang("there is no Slang for it on integers")
    template, rule, wraps = _OF_INTEGERS[name]
    bound = rule(*(each.of.bound for each in operands))
    if name == "bitwise_and" and number is not None and number >= 0:
        bound = number
    if name == "mul" and bound >= 2**31:
        template = "wrappingProduct({0}, {1})"
    return at.apply(template, at.kind, *operands, bound=bound, wraps=wraps)


def _add(name: str, at: Operation, a: Term, b: Term, alpha: float = 1) -> Elements:
    return arithmetic(name, at, a, b if alpha == 1 else arithmetic("mul", at, b, alpha))


def _divide(at: Operation, a: Term, b: Term, rounding_mode: str | None = None) -> Elements:
    return arithmetic(f"{rounding_mode}_divide" if rounding_mode else "div", at, a, b)


def _compare(symbol: str, at: Operation, a: Tensor, b: Any) -> Elements:
    kind = kind_of(torch.result_type(a, b))
    return at.apply(f"{{0}} {symbol} {{1}}", "bool", at.term(a, kind), at.term(b, kind))


def _where(at: Operation, condition: Term, a: Term, b: Term) -> Elements:
    choices = at.term(a, at.kind), at.term(b, at.kind)
    bound = max(each.of.bound for each in choices)
    operands = at.term(condition, "bool"), *choices
    return at.apply("select({0}, {1}, {2})", at.kind, *operands, bound=bound, wraps=True)


def _clamp_floats(at: Operation, x: Term, low: Term | None, high: Term | None) -> Elements:
    """On a bound the slope is 1. From torch 2.14 on it is 0, or shared if the bound is a tensor."""
    names = "atLeast", "atMost"
    if torch.__version__ >= "2.14.0.dev0":
        are_tensors = isinstance(low, Tensor) or isinstance(high, Tensor)
        names = ("greater", "lesser") if are_tensors else ("above", "below")
    clamped = at.term(x, "float")
    for name, bound in zip(names, (low, high), strict=True):
        clamped = clamped if bound is None else _function(at, name, clamped, bound)
    return clamped


def _clamp(at: Operation, x: Term, low: Term | None = None, high: Term | None = None) -> Elements:
    if at.kind == "float":
        return _clamp_floats(at, x, low, high)
    if low is not None and high is not None:
        operands = [at.term(each, at.kind) for each in (x, low, high)]
        bound = max(each.of.bound for each in operands[1:])
        return at.apply("clamp({0}, {1}, {2})", at.kind, *operands, bound=bound)
    limit = high if low is None else low
    assert limit is not None
    return arithmetic("minimum" if low is None else "maximum", at, x, limit)


def _power(at: Operation, base: Term, exponent: Term) -> Elements:
    """A GPU's `pow` takes no negative base."""
    if at.kind != "float":
        return arithmetic("pow", at, base, exponent)
    number = _constant(at.term(exponent, "float"))
    if name := {2: "square", 0.5: "sqrt", -0.5: "rsqrt"}.get(number or 0):
        result = _function(at, name, base)
    elif number is not None and number % 1 == 0 and abs(number) <= 16:
        result = _function(at, f"wholePower<{int(abs(number))}>", base)
        result = arithmetic("reciprocal", at, result) if number < 0 else result
    else:
        result = _function(at, "power", base, exponent)
    return result.moved(lambda positions: positions.expand(at.shape))


def _gelu(at: Operation, x: Term, approximate: str = "none") -> Elements:
    return _function(at, "geluTanh" if approximate == "tanh" else "gelu", x)


def _elu(at: Operation, x: Term, alpha: float = 1, scale: float = 1, rate: float = 1) -> Elements:
    result = _function(at, "elu", x, alpha, rate)
    return result if scale == 1 else arithmetic("mul", at, scale, result)


def _softplus(at: Operation, x: Term, beta: float = 1, threshold: float = 20) -> Elements:
    extras = () if (beta, threshold) == (1, 20) else (beta, threshold)
    return _function(at, "softplus", x, *extras)


def _round(at: Operation, x: Term, decimals: int = 0) -> Elements:
    if not decimals:
        return arithmetic("round", at, x)
    scale = math.pow(10, decimals)
    return arithmetic("div", at, _round(at, arithmetic("mul", at, x, scale)), scale)


_PLAIN = *_OF_FLOATS, *_OF_INTEGERS, "reciprocal", "bitwise_left_shift"
LOWERINGS: dict[str, Callable[..., Elements]] = {
    **{name: functools.partial(arithmetic, name) for name in _PLAIN},
    **{f"logical_{name}": functools.partial(arithmetic, name) for name in _LOGIC},
    **{name: functools.partial(_compare, symbol) for name, symbol in _COMPARISONS.items()},
    "__lshift__": functools.partial(arithmetic, "bitwise_left_shift"),
    "__rshift__": functools.partial(arithmetic, "bitwise_right_shift"),
    "add": functools.partial(_add, "add"),
    "sub": functools.partial(_add, "sub"),
    "rsub": lambda at, a, b, alpha=1: _add("sub", at, b, a, alpha),
    "div": _divide,
    "pow": _power,
    "round": _round,
    "where": _where,
    "masked_fill": lambda at, x, mask, value: _where(at, mask, value, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda at, x, high: _clamp(at, x, None, high),
    "hardtanh": lambda at, x, low=-1, high=1: _function(at, "hardtanh", x, low, high),
    "leaky_relu": lambda at, x, slope=0.01: _function(at, "leakyRelu", x, slope),
    "_prelu_kernel": lambda at, x, slope: _function(at, "leakyRelu", x, slope),
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda at, x, alpha=1: _elu(at, x, alpha, 1, 1 / alpha),
    "softplus": _softplus,
}
