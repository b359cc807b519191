"""Launches an eager op's kernel. It meets all sizes, so its classes of sizes are few and wide."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.ir import Range
from slang_inductor.runtime.direct.launcher import Launcher
from slang_inductor.tuning.variants import ALIGNED, USEFUL_DIVISOR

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

    def classes(self, sizes: Sequence[int]) -> tuple[tuple[str, Range], ...]:
        return tuple(zip(self.kernel.sizes, map(wide_class, sizes), strict=True))

    def launch(
        self, tensors: Sequence[torch.Tensor], sizes: tuple[int, ...], scalars: tuple[Any, ...]
    ) -> None:
        addresses = [*map(torch._C.TensorBase.data_ptr, tensors)]
        key = sizes, math.gcd(WIDEST_ACCESS, *addresses) == WIDEST_ACCESS
        if (run := self._runs.get(key)) is None:
            misaligned = ALIGNED if key[1] else frozenset(self.kernel.buffers)
            self._remember(key, run := self.bind(self.variant(sizes, misaligned).scheduled, sizes))
        run(addresses, sizes + scalars)
