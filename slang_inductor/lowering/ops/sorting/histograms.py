"""`histc` in terms of other ops, for a device on which ATen does not run."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

# With few bins, atomic adds would queue up, so each bin counts for itself.
_FEW_BINS = 256


def histc(x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Any:
    """Bins are found with eager's arithmetic. Integers are counted as on CUDA."""
    if x.dtype is torch.bool or x.is_complex():
        return NotImplemented
    torch._check(bins > 0, lambda: f"histc takes at least 1 bin, not {bins}.")
    is_finite = all(abs(each) < torch.inf for each in (min, max))
    torch._check(is_finite, lambda: f"histc's range of [{min}, {max}] is not finite.")
    torch._check(min <= max, lambda: f"histc's max must not be below its min: [{min}, {max}].")
    if guard_or_false(x.numel() == 0):
        return x.new_zeros(bins)
    is_float = x.is_floating_point()
    values = x.detach().flatten()
    values = values.to(torch.promote_types(x.dtype, torch.float32) if is_float else torch.int64)
    low, high = _range(values) if min == max else (values.new_full((), n) for n in (min, max))
    places = ((values - low) * bins).div(high - low, rounding_mode=None if is_float else "trunc")
    is_inside = (values >= low) & (values <= high)
    places = places.where(is_inside, 0).long().clamp(0, bins - 1)
    if guard_or_false(bins <= _FEW_BINS):
        hits = (places == torch.arange(bins, device=x.device)[:, None]) & is_inside
        return hits.sum(1).to(x.dtype)
    counts = x.new_zeros(bins, dtype=torch.int32)
    return counts.index_put([places], is_inside.int(), accumulate=True).to(x.dtype)


def _range(values: Tensor) -> tuple[Tensor, Tensor]:
    low, high = values.amin(), values.amax()
    is_finite = low.isfinite() & high.isfinite()
    torch.ops.aten._assert_async.msg(is_finite, "the range of histc's elements is not finite")
    margin = (low == high).to(values.dtype)
    return low - margin, high + margin
