"""Pooling and its gradients, where Inductor leaves them to ATen, raises, or gets them wrong."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv

from slang_inductor.errors import ArgumentError

_MOST_WINDOWS = 64  # A kernel spells out each one that may cover an element.


def adaptive_average(x: Any, size: Sequence[Any]) -> Any:
    """Inductor fixes the operand's size, and takes the result's for a number too."""
    numbers = [*map(V.graph.sizevars.guard_int, size)]
    return lowering.lowerings[V.graph.current_node.target](x, numbers)


def check_divisor(*arguments: Any) -> None:
    """Torch 2.11 traces three axes with a divisor of zero, which Inductor takes for none."""
    if arguments[6:] == (0,):
        raise ArgumentError("The divisor_override of avg_pool3d must not be zero.")


def average_gradient(
    gradient: Any,
    x: Any,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Any:
    """Under `ceil_mode` the last window may hang over the padding, and that part never counts.

    Inductor's counts it. It also takes no single number for all axes of a window.
    """
    op = V.graph.current_node.target
    rank = 3 if "3d" in op.name() else 2
    window, stride, padding = (
        [*each] * rank if len(each) == 1 else each
        for each in (window, stride or window, padding or [0])
    )
    padded = [size + 2 * extra for size, extra in zip(x.get_size()[-rank:], padding, strict=True)]

    def lengths(index: Sequence[sympy.Expr]) -> list[sympy.Expr]:
        axes = zip(index[-rank:], window, stride, padded, strict=True)
        return [sympy.Min(length, end - at * step) for at, length, step, end in axes]

    load = gradient.make_loader()

    def divided(index: Sequence[sympy.Expr]) -> Any:
        return ops.truediv(load(index), ops.index_expr(math.prod(lengths(index)), torch.int64))

    if ceil_mode and counts_padding and divisor is None:
        last = lengths([count - 1 for count in gradient.get_size()])
        if not V.graph.sizevars.statically_known_list_equals(last, [*window]):
            kind = {"device": x.get_device(), "dtype": x.get_dtype()}
            gradient = ir.Pointwise.create(**kind, inner_fn=divided, ranges=gradient.get_size())
            divisor = 1
    settings = window, stride, padding, ceil_mode, counts_padding, divisor
    return lowering.lowerings[op](gradient, x, *settings)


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
