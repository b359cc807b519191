"""Whether two results agree, up to the rounding that another order of summing brings."""

import math

import torch
from torch import Tensor

from slang_inductor.ir import Apply, DType, Field, Kernel, Store
from slang_inductor.tuning.site import Site

# Results are compared this many elements at a time, to need no third copy.
_PIECE = 1 << 18
# A buffer has no shape. So many neighbours stand in for a row.
_ROW = 256
_TOLERANCES = {DType.FLOAT64: 1e-9, DType.FLOAT32: 1e-3, DType.FLOAT16: 1e-2, DType.BFLOAT16: 3e-2}
# A sum's terms may be so many times a typical result.
_SPREAD = 8
# Under a half, since two masks may be added.
_NEAR = 0.45


def tolerance_for(kernel: Kernel, buffer: str) -> float:
    """That of the narrowest float in which its values are computed or stored."""
    if not kernel.buffers[buffer].is_float:
        return 0
    stored = (e.value for e in kernel.effects if isinstance(e, Store) and e.buffer == buffer)
    steps = (kernel.values[at] for at in kernel.closure(stored))
    dtypes = {step.dtype for step in steps if isinstance(step, Apply | Field)}
    return max(_TOLERANCES.get(dtype, 0) for dtype in (*dtypes, kernel.buffers[buffer]))


def within(actual: Tensor, expected: Tensor, bound: Tensor | float) -> Tensor:
    """For each element. An infinity or a NaN must be matched, whatever the bound."""
    close = (actual == expected) | (actual.isnan() & expected.isnan())
    if expected.is_floating_point() or expected.is_complex():
        close |= ((actual - expected).abs() <= bound) & actual.isfinite() & expected.isfinite()
    return close


def rounding_scale(actual: Tensor, expected: Tensor) -> Tensor:
    """For each element, the magnitude that its rounding is a share of.

    A sum that cancels is small, but rounds as its large terms do. They are unknown here, so
    typical results stand in for them: those of the element's row, of its column, or of all.

    Only elements that differ count, since the others show no rounding. Nor do those near the
    largest, however many they are. So a mask's -1e4 or -1e9 loosens no other element's bound.
    """
    magnitude = expected.abs().to(torch.promote_types(expected.dtype.to_real(), torch.float32))
    magnitude = magnitude.nan_to_num(0, 0)
    if not magnitude.numel():
        return magnitude
    rounded = magnitude.where((actual != expected) & (magnitude > 0), 0)
    largest = rounded.amax()
    sample = rounded.where((rounded > 0) & (rounded < largest * _NEAR), math.nan)
    typical = _typical(sample.flatten(), 0).squeeze()
    for axis in range(sample.dim()):
        typical = typical.fmax(_typical(sample, axis))
    return magnitude.fmax((typical * _SPREAD).minimum(largest))


def _typical(sample: Tensor, axis: int) -> Tensor:
    """The upper quartile, without NaNs. `nanquantile` refuses large tensors."""
    place = (sample.isfinite().sum(axis, keepdim=True) - 1).clamp(min=0) * 3 // 4
    return sample.sort(axis).values.gather(axis, place)


def agrees(site: Site, buffer: str, expected: Tensor) -> bool:
    tolerance = tolerance_for(site.kernel, buffer)
    for start in range(0, len(expected), _PIECE):
        wanted = expected[start : start + _PIECE]
        found = site.read(buffer, range(start, start + len(wanted)))
        if not _piece_agrees(found, wanted, tolerance):
            return False
    return True


def _piece_agrees(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if not tolerance:
        return torch.equal(found, wanted)
    if within(found, wanted, tolerance * wanted.abs()).all():
        return True
    found, wanted = (
        torch.nn.functional.pad(each, (0, -len(each) % _ROW)).view(-1, _ROW)
        for each in (found, wanted)
    )
    # Below the smallest normal number, rounding no longer shrinks with the value.
    least = torch.finfo(wanted.dtype).smallest_normal
    bound = tolerance * rounding_scale(found, wanted).clamp(min=least)
    return bool(within(found, wanted, bound.clamp(min=_hidden_rounding(wanted))).all())


def _hidden_rounding(wanted: Tensor) -> float:
    """16 bits hide float32's rounding, so the only element that differs may be one that cancels.

    Each magnitude counts once, and the largest not at all, so that masks are not typical.
    """
    if wanted.itemsize > 2:
        return 0
    magnitudes = wanted.float().abs().nan_to_num(0, 0).unique()
    return _TOLERANCES[DType.FLOAT32] * float(magnitudes[max(len(magnitudes) - 2, 0) // 2])
