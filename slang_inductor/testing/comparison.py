"""Compares one part of a compiled call's outcome with eager's."""

import reprlib
import warnings
from typing import Any

import torch
from torch import Tensor

from slang_inductor.contents import Opaque
from slang_inductor.tuning.agreement import rounding_scale, within

ABSENT = object()
# A whole model's rounding, as a share of each element and of its scale.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# A tensor may be nothing but rounding, as the gradient of a bias before a norm is.
_LEAST_SCALE = 0.1


def difference(
    name: str, actual: Any, expected: Any, rtol: float | None, atol: float | None
) -> str | None:
    """Warns of what it cannot compare."""
    if actual is ABSENT or expected is ABSENT:
        return f"Only {'eager' if actual is ABSENT else 'the compiled call'} has it."
    if isinstance(actual, Opaque) and isinstance(expected, Opaque):
        if actual.value is not expected.value:
            kind = type(expected.value).__name__
            warnings.warn(f"{name}, a {kind}, could not be compared with eager's.", stacklevel=1)
        return None
    if isinstance(actual, type) and isinstance(expected, type):  # Each call may define its own.
        actual, expected = actual.__name__, expected.__name__
    if all(isinstance(each, float | complex) for each in (actual, expected)):
        actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        return _of_tensors(actual.detach(), expected.detach(), rtol, atol)
    if type(actual) is type(expected) and actual == expected:
        return None
    return f"It is {reprlib.repr(actual)}, not {reprlib.repr(expected)}."


def _of_tensors(
    actual: Tensor, expected: Tensor, rtol: float | None, atol: float | None
) -> str | None:
    share = _TOLERANCES.get(expected.dtype.to_real(), 0)
    rtol = share if rtol is None else rtol
    if share and atol is None and _kind(actual) == _kind(expected) and not expected.is_meta:
        actual, expected = actual.to_dense(), expected.to_dense()
        if within(actual, expected, rtol * expected.abs() + share * _LEAST_SCALE).all():
            return None  # Finding the scales takes a sort along each axis.
        scale = rounding_scale(actual, expected).clamp(min=_LEAST_SCALE)
        close = within(actual, expected, rtol * expected.abs() + share * scale)
        # Only the other elements are left for the message.
        actual, rtol = expected.where(close, actual), 0
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol or 0, equal_nan=True)
    except AssertionError as error:
        return str(error)
    return None


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout
