"""The gradient of adaptive average pooling, which Inductor leaves to ATen."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv

_MOST_WINDOWS = 64  # A kernel spells out each one that may cover an element.


def adaptive_average_gradient(gradient: Any, x: Any) -> Any:
    """Window o of an axis runs from floor(o * inputs / outputs) to the next start's ceiling."""
    rank = 3 if "3d" in V.graph.current_node.target.name() else 2
    guard = V.graph.sizevars.guard_int
    axes = [
        (guard(inputs), guard(outputs))
        for inputs, outputs in zip(x.get_size()[-rank:], gradient.get_size()[-rank:], strict=True)
    ]
    counts = [1 if inputs % outputs == 0 else outputs // inputs + 2 for inputs, outputs in axes]
    if functools.reduce(operator.mul, counts) > _MOST_WINDOWS:
        return None
    gradient.realize_hint()
    load = gradient.make_loader()

    def number(expression: sympy.Expr | int, dtype: torch.dtype = torch.int64) -> Any:
        return ops.index_expr(sympy.sympify(expression), dtype)

    def share(index: Sequence[sympy.Expr], offsets: Sequence[int]) -> Any:
        windows, tests, area = [], [], sympy.S.One
        for at, offset, (inputs, outputs) in zip(index[-rank:], offsets, axes, strict=True):
            window = FloorDiv(at * outputs, inputs) + offset
            start = FloorDiv(window * inputs, outputs)
            area *= FloorDiv((window + 1) * inputs + outputs - 1, outputs) - start
            windows.append(window)
            tests.append(ops.le(number(start), number(at)))
        value = ops.masked(
            functools.reduce(operator.and_, tests), lambda: load([*index[:-rank], *windows]), 0.0
        )
        return ops.truediv(value, number(area, torch.float32))

    def total(index: Sequence[sympy.Expr]) -> Any:
        every = itertools.product(*map(range, counts))
        return functools.reduce(operator.add, (share(index, offsets) for offsets in every))

    return ir.Pointwise.create(
        device=x.get_device(), dtype=x.get_dtype(), inner_fn=total, ranges=x.get_size()
    )
