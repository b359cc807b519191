"""Launches an eager op's kernel. It meets all sizes, so its classes of sizes are few and wide."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.ir import Range, range_of
from slang_inductor.ir.ranges import EVERY_INDEX, peak_magnitude
from slang_inductor.program.model import KernelEntry, Policy
from slang_inductor.runtime.direct.device import DirectDevice
from slang_inductor.runtime.direct.launcher import Launcher
from slang_inductor.tuning.variants import ALIGNED, USEFUL_DIVISOR

NARROW_REACH = 2**30
_SMALLEST_BOUND = 64
_BOUND_GROWTH = 16


def wide_class(size: int) -> Range:
    """
    >>> wide_class(48), wide_class(768)
    (Range(low=0, high=64, divisor=1), Range(low=0, high=1024, divisor=8))
    """
    bound = _SMALLEST_BOUND
    while bound < abs(size):
        bound *= _BOUND_GROWTH
    is_wide = abs(size) >= _SMALLEST_BOUND and size % USEFUL_DIVISOR == 0
    return Range(-bound if size < 0 else 0, bound, USEFUL_DIVISOR if is_wide else 1)


class EagerLauncher(Launcher):
    """No observer sees it: they watch compiled graphs, and use eager ops to do so."""

    def __init__(self, entry: KernelEntry, device: DirectDevice, policy: Policy) -> None:
        super().__init__(entry, device, policy)
        self._is_narrow = functools.cache(self._has_narrow_indices)

    def classes(self, sizes: Sequence[int]) -> tuple[tuple[str, Range], ...]:
        """The wide classes of a few sizes multiply to more than 32 bits, which few tensors need."""
        wide = tuple(zip(self.kernel.sizes, map(wide_class, sizes), strict=True))
        is_narrow = self._is_narrow(super().classes(sizes))
        return (*wide, (EVERY_INDEX, Range(0, NARROW_REACH))) if is_narrow else wide

    def _has_narrow_indices(self, classes: tuple[tuple[str, Range], ...]) -> bool:
        """Its work bounds the indices that schedules add, of flat positions and of scratch."""
        kernel, facts = self.kernel, self.kernel.with_axes(dict(classes))
        indices = *kernel.indices(), kernel.rows, kernel.row_size
        peaks = (peak_magnitude(index, facts) for index in indices)
        return max(*peaks, range_of(kernel.work, facts).high) <= NARROW_REACH

    def launch(
        self, tensors: Sequence[torch.Tensor], sizes: tuple[int, ...], scalars: tuple[Any, ...]
    ) -> None:
        addresses = [*map(torch._C.TensorBase.data_ptr, tensors)]
        key = sizes, math.gcd(WIDEST_ACCESS, *addresses) == WIDEST_ACCESS
        if (run := self._runs.get(key)) is None:
            misaligned = ALIGNED if key[1] else frozenset(self.kernel.buffers)
            self._remember(key, run := self.bind(self.variant(sizes, misaligned).scheduled, sizes))
        run(addresses, sizes + scalars)
