"""Whether two runs of a kernel agree, up to the rounding that another order of summing brings."""

import torch

from slang_inductor.ir import Apply, DType, Field, Kernel, Store
from slang_inductor.tuning.site import Site

# Results are compared this many elements at a time, to need no third copy.
_PIECE = 1 << 18
_TOLERANCES = {DType.FLOAT64: 1e-9, DType.FLOAT32: 1e-3, DType.FLOAT16: 1e-2, DType.BFLOAT16: 3e-2}


def tolerance_for(kernel: Kernel, buffer: str) -> float:
    """That of the narrowest float in which its values are computed or stored."""
    if not kernel.buffers[buffer].is_float:
        return 0
    stored = (e.value for e in kernel.effects if isinstance(e, Store) and e.buffer == buffer)
    steps = (kernel.values[at] for at in kernel.closure(stored))
    dtypes = {step.dtype for step in steps if isinstance(step, Apply | Field)}
    return max(_TOLERANCES.get(dtype, 0) for dtype in (*dtypes, kernel.buffers[buffer]))


def close_elements(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> torch.Tensor:
    """The tolerance is a share of the largest element, since a sum's rounding scales with that."""
    close = actual == expected
    if tolerance and len(expected):
        scale = expected.abs().nan_to_num(0, 0).amax()
        close |= (actual - expected).abs() <= tolerance * scale
        close |= actual.isnan() & expected.isnan()
    return close


def agrees(site: Site, buffer: str, expected: torch.Tensor) -> bool:
    verdict = torch.ones((), dtype=torch.bool, device=expected.device)
    tolerance = tolerance_for(site.kernel, buffer)
    for start in range(0, len(expected), _PIECE):
        wanted = expected[start : start + _PIECE]
        found = site.read(buffer, range(start, start + len(wanted)))
        verdict &= close_elements(found, wanted, tolerance).all()
    return bool(verdict)
