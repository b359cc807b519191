"""A complex tensor as two real ones, and its arithmetic."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pair(NamedTuple):
    real: Tensor
    imag: Tensor


def parts(value: Any) -> tuple[Any, Any]:
    """Of a pair, a real tensor or a number. One that has no imaginary part has None."""
    if isinstance(value, Pair | complex):
        return value.real, value.imag
    return (value.float() if isinstance(value, Tensor) else value), None


def paired(real: Any, imag: Any) -> Pair:
    """One of the two is a tensor of the whole shape."""
    like = real if isinstance(real, Tensor) else imag
    whole = (p if isinstance(p, Tensor) else like.new_full((), p or 0) for p in (real, imag))
    return Pair(*torch.broadcast_tensors(*whole))


def times(first: Any, second: Any, product: Any = lambda a, b: a * b) -> Pair:
    (a, b), (c, d) = parts(first), parts(second)
    if b is None or d is None:
        crossed = None if b is d else product(a, d) if b is None else product(b, c)
        return paired(product(a, c), crossed)
    return paired(product(a, c) - product(b, d), product(a, d) + product(b, c))


def plus(first: Any, second: Any, alpha: Any = 1) -> Pair:
    (a, b), (c, d) = parts(first), parts(second if alpha == 1 else _scaled(second, alpha))
    return paired(a + c, d if b is None else b if d is None else b + d)


def _scaled(value: Any, factor: Any) -> Any:
    return times(value, factor) if isinstance(value, Pair | Tensor) else value * factor


def divided(first: Any, second: Any) -> Pair:
    (a, b), (c, d) = parts(first), parts(second)
    if d is None:
        return paired(a / c, None if b is None else b / c)
    if isinstance(second, complex):
        return times(first, 1 / second)
    size = torch.hypot(c, d)  # Its square could overflow.
    return divided(times(first, Pair(c / size, -d / size)), size)


def polar(size: Any, angle: Tensor) -> Pair:
    return paired(size * angle.cos(), size * angle.sin())


def direction(x: Pair) -> Pair:
    size = torch.hypot(*x)
    return Pair(*(torch.where(size == 0, 0, part / size) for part in x))
