"""The derivatives of `digamma`, which train a Beta, Gamma or Dirichlet distribution's entropy."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slang_inductor.lowering.context import Request

_HIGHEST_LOW_ORDER, _STEPS, _LARGEST_FACTORIAL = 4, 10, 170
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66  # B(2), B(4) and so on


def _polynomial(x: Tensor, coefficients: list[float]) -> Any:
    total: Any = coefficients[-1]
    for each in reversed(coefficients[:-1]):
        total = total * x + each
    return total


def _of_positive(order: int, x: Tensor) -> Tensor:
    """Some terms of the sum of (x + k)^-(order + 1). Euler and Maclaurin give the rest."""
    factorial, inverse = math.factorial, 1 / (x + _STEPS)
    series = [
        number * factorial(2 * k + order - 1) / factorial(2 * k)
        for k, number in enumerate(_BERNOULLI, 1)
    ]
    small = factorial(order) / 2 + inverse * _polynomial(inverse * inverse, series)
    total = inverse**order * (factorial(order - 1) + inverse * small)
    for step in reversed(range(_STEPS)):
        total = total + factorial(order) * (1 / (x + step)) ** (order + 1)
    return total * (-1) ** (order + 1)


def _cotangents_derivative(order: int) -> list[float]:
    """As a polynomial in the cotangent c, whose own derivative is -(1 + c^2).

    >>> _cotangents_derivative(2)
    [0, 2, 0, 2]
    """
    coefficients: list[float] = [0, 1]
    for _ in range(order):
        slope = [power * each for power, each in enumerate(coefficients)][1:]
        coefficients = [-a - b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    return coefficients


def _cotangent(half_turns: Tensor) -> Tensor:
    """For up to a half. There it must be zero, which a rounded π would miss."""
    size = half_turns.abs()
    tangent = torch.tan(math.pi * size.minimum(0.5 - size))
    return torch.where(size > 0.25, tangent, 1 / tangent).copysign(half_turns)


def _of_low_order(order: int, x: Tensor) -> Tensor:
    """It needs no powers, so it compiles and runs faster than `zeta`."""
    direct, rest = _of_positive(order, torch.where(x > 0, x, 1 - x)), x - x.round()
    poles = _polynomial(_cotangent(rest), _cotangents_derivative(order))
    reflected = (-1) ** order * direct - math.pi ** (order + 1) * poles
    reflected = torch.where(rest == 0, (-1) ** (order + 1) * math.inf, reflected)
    return torch.where(x > 0, direct, reflected)


def table(request: Request) -> dict[Any, Callable[..., Any]]:
    def polygamma(order: int, given: Tensor) -> Any:
        if given.device != request.main or not 0 <= order <= _LARGEST_FACTORIAL:
            return NotImplemented
        if order == 0:
            return given.digamma()
        dtype = torch.result_type(given, 1.0)
        x = given.to(torch.promote_types(dtype, torch.float32))
        if order <= _HIGHEST_LOW_ORDER and x.dtype is torch.float32:
            return _of_low_order(order, x).to(dtype)
        zeta = torch.special.zeta(torch.full_like(x, order + 1), x)
        return (zeta * float((-1) ** (order + 1) * math.factorial(order))).to(dtype)

    is_atens = request.description.has_vendor_library
    return {} if is_atens else {torch.ops.aten.polygamma.default: polygamma}
