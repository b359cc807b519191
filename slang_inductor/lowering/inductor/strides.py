"""Compares and changes strides, where Inductor's own ways raise."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from slang_inductor.dtypes import DTYPES

aten = torch.ops.aten


def fill_order(original: Callable[..., Any], seq: Sequence[Any], shape_env: Any = None) -> Any:
    has_formulas = any(isinstance(each, sympy.Expr) and each.free_symbols for each in seq)
    return original(seq, V.graph.sizevars.shape_env if has_formulas else shape_env)


def are_ordered(original: Callable[..., Any], layout: ir.Layout, order: Sequence[int]) -> bool:
    if free_unbacked_symbols(layout.stride):
        return original(layout, order)
    sizes = V.graph.sizevars
    axes = sorted(range(len(order)), key=order.__getitem__)
    strides = [
        layout.stride[x] for x in axes if not sizes.statically_known_equals(layout.size[x], 1)
    ]
    return not any(sizes.guard_or_false(sympy.Gt(*pair)) for pair in itertools.pairwise(strides))


def restrided(original: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """ATen copies a dtype that has no kernels. Inductor's own copy is then unused, and dropped."""
    first, result = len(V.graph.operations), original(x, *args, **kwargs)
    added = V.graph.operations[first:]
    if x.get_dtype() in DTYPES or not any(isinstance(each, ir.ComputedBuffer) for each in added):
        return result
    new, copy = (
        lowering.fallback_handler(op, add_to_fallback_set=False)
        for op in (aten.new_empty_strided.default, aten.copy.default)
    )
    return copy(new(x, [*result.get_size()], [*result.get_stride()]), x)
