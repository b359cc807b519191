"""The everyday pointwise ops. Each formula takes the op's arguments, promoted to one dtype."""

import math
from collections.abc import Callable
from typing import Any

from slang_inductor.torch_device.kernels.elements import Element

_OF_ONE = """sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh
    tanh sigmoid erf erfc erfinv floor ceil trunc round reciprocal relu isnan isinf signbit
    bitwise_not logical_not abs neg sign"""
_OF_TWO = """mul maximum minimum remainder fmod atan2 copysign eq ne lt le gt ge bitwise_and
    bitwise_or bitwise_xor logical_and logical_or logical_xor"""

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _scaled(x: Element, factor: Element | None) -> Element:
    return x if factor is None else x * factor


def _divide(a: Element, b: Element, *, rounding_mode: str | None = None) -> Element:
    return a.apply({None: "truediv", "floor": "floordiv", "trunc": "truncdiv"}[rounding_mode], a, b)


def _clamp(x: Element, low: Element | None = None, high: Element | None = None) -> Element:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


def _lerp(start: Element, end: Element, weight: Element) -> Element:
    """From the nearer end, so that weights of 0 and 1 are exact."""
    gap = end - start
    return (weight.abs() < 0.5).where(start + weight * gap, end - gap * (1.0 - weight))


def _gelu(x: Element, *, approximate: str = "none") -> Element:
    if approximate == "tanh":
        return 0.5 * x * (1.0 + (_GELU_SCALE * (x + _GELU_CUBIC * x * x * x)).tanh())
    return 0.5 * x * (1.0 + (x * math.sqrt(0.5)).erf())


def _gelu_backward(gradient: Element, x: Element, *, approximate: str = "none") -> Element:
    if approximate == "tanh":
        tanh = (_GELU_SCALE * (x + _GELU_CUBIC * x * x * x)).tanh()
        slope = _GELU_SCALE * (1.0 + 3 * _GELU_CUBIC * x * x)
        return gradient * (0.5 * (1.0 + tanh) + 0.5 * x * (1.0 - tanh * tanh) * slope)
    density = (-0.5 * x * x).exp() * (1 / math.sqrt(2 * math.pi))
    return gradient * (0.5 * (1.0 + (x * math.sqrt(0.5)).erf()) + x * density)


def _silu_backward(gradient: Element, x: Element) -> Element:
    return gradient * x.sigmoid() * (1.0 + x * (1.0 - x.sigmoid()))


def _of_one(op: str) -> Callable[[Element], Element]:
    return lambda x: x.apply(op, x)


def _of_two(op: str) -> Callable[[Element, Element], Element]:
    return lambda a, b: a.apply(op, a, b)


FORMULAS: dict[str, Callable[..., Any]] = {
    **{op: _of_one(op) for op in _OF_ONE.split()},
    **{op: _of_two(op) for op in _OF_TWO.split()},
    "sgn": _of_one("sign"),
    "floor_divide": _of_two("floordiv"),
    "add": lambda a, b, *, alpha=None: a + _scaled(b, alpha),
    "sub": lambda a, b, *, alpha=None: a - _scaled(b, alpha),
    "rsub": lambda a, b, *, alpha=None: b - _scaled(a, alpha),
    "div": _divide,
    "pow": _of_two("pow"),
    "addcmul": lambda x, a, b, *, value=None: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, *, value=None: x + _scaled(a, value) / b,
    "lerp": _lerp,
    "clamp": _clamp,
    "clamp_min": _of_two("maximum"),
    "clamp_max": _of_two("minimum"),
    "where": lambda condition, a, b: condition.where(a, b),
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "gelu": _gelu,
    "silu": lambda x: x * x.sigmoid(),
    "threshold_backward": lambda gradient, x, threshold: (x <= threshold).where(0, gradient),
    "sigmoid_backward": lambda gradient, y: gradient * (1.0 - y) * y,
    "tanh_backward": lambda gradient, y: gradient * (1.0 - y * y),
    "gelu_backward": _gelu_backward,
    "silu_backward": _silu_backward,
    "native_dropout_backward": lambda gradient, kept, scale: gradient * kept * scale,
}

# ATen computes these powers another way, which differs at zeros and infinities, and is exact.
POWERS: dict[float, Callable[..., Element]] = {
    2: lambda x, _: x * x,
    3: lambda x, _: x * x * x,
    0.5: lambda x, _: x.sqrt(),
    -0.5: lambda x, _: x.rsqrt(),
    -1: lambda x, _: 1.0 / x,
    -2: lambda x, _: 1.0 / (x * x),
}
