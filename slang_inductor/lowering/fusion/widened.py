"""Keeps a backward from storing float32 values that it can make again from fewer bytes.

Inductor stores a shared value that has over four loads, however small their tensors are. A norm's
statistics and weights are four, so the activation after it would pass through memory in float32.
"""

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from slang_inductor.lowering import context

# Beyond these, the arithmetic and the loads from the cache take longer than the memory saved.
_MOST_OPS, _MOST_LOADS = 64, 12
_SMALL_SHARE = 16


def is_cheap_to_repeat(box: ir.StorageBox) -> bool:
    compilation, loops = context.current(), box.data
    if compilation.kind != "backward" or compilation.request.description.serial:
        return False
    if not (isinstance(loops, ir.Pointwise) and loops.dtype is torch.float32):
        return False
    if loops.inner_fn_opcount().num_ops > _MOST_OPS or loops.num_reads() > _MOST_LOADS:
        return False
    points = {
        read: V.graph.get_dep_size_hint(read, count_bytes=False) for read in loops.get_reads()
    }
    most = max(points.values(), default=0)
    large = [read.name for read, count in points.items() if count * _SMALL_SHARE > most]
    return 0 < len(large) <= 2 and len(large) < len(points) and all(map(_is_stored_half, large))


def _is_stored_half(name: str) -> bool:
    """What a loop computes might otherwise never have left its kernel."""
    is_computed = isinstance(V.graph.try_get_buffer(name), ir.ComputedBuffer)
    return V.graph.get_dtype(name).itemsize == 2 and not is_computed
