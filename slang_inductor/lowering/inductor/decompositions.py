"""The decompositions that AOTAutograd applies while it traces: Inductor's, and ours over them."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.symbolic_shapes import statically_known_true

from slang_inductor.lowering.ops.matrices import decompositions as matrices

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)


def _index_fill(x: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    """To keep a permuted operand's strides, torch 2.11's would put a write into the graph."""
    filled = torch._refs.index_fill(
        x.clone(memory_format=torch.contiguous_format), dim, index, value
    )
    return filled if x.is_contiguous() else aten.copy.default(torch.empty_like(x), filled)


def _index_add(x: torch.Tensor, dim: int, index: torch.Tensor, source: Any, **alpha: Any) -> Any:
    """Inductor's would broadcast a source that eager refuses."""
    for axis in range(x.dim()):
        fits = source.dim() == x.dim() and (
            axis == dim % x.dim() or source.size(axis) == x.size(axis)
        )
        torch._check(
            x.dim() == 1 or fits,
            lambda: "index_add takes a source of its tensor's shape, in all dimensions but `dim`.",
        )
    return select_decomp_table()[aten.index_add.default](x, dim, index, source, **alpha)


def _index_put(
    x: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False
) -> Any:
    """A 16-bit atomic add is a loop that rounds each time, and crawls where many meet."""
    is_crowded = statically_known_true(values.numel() >= 2 * x.numel())
    if not (accumulate and x.dtype == values.dtype in _HALVES and is_crowded):
        return NotImplemented
    return aten.index_put.default(x.float(), indices, values.float(), True).to(x.dtype)


def _as_strided_copy(x: torch.Tensor, *layout: Any, **named: Any) -> torch.Tensor:
    """As a view, it gets eager's layout, and the memory beyond its operand that it reads."""
    return aten.as_strided.default(x, *layout, **named).clone(memory_format=torch.contiguous_format)


# One that returns NotImplemented leaves its op whole.
_REPLACED: dict[Any, Callable[..., Any]] = {
    **matrices.TABLE,
    aten.as_strided_copy.default: _as_strided_copy,
    aten.index_add.default: _index_add,
    aten.index_put.default: _index_put,
    aten.index_fill.int_Scalar: _index_fill,
    aten.index_fill.int_Tensor: _index_fill,
}


def table() -> dict[Any, Callable[..., Any]]:
    """For the settings that are in force."""
    chosen = {**select_decomp_table(), **_REPLACED}
    if config.fallback_random:
        # Inductor's is a comparison with `rand`, which is not eager's draw on CUDA.
        chosen.pop(aten.bernoulli.default, None)
    return chosen
