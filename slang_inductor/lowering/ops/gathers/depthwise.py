"""Convolutions with a group for each channel, in plain arithmetic with the channels side by side.

A small window that pointwise ops follow is one too, and fuses with them. Otherwise, and for the
gradients, a thread takes a strip of a line, whose windows share most of their loads.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import CeilDiv, FloorDiv, ModularIndexing

from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.lowering import context
from slang_inductor.lowering.inductor import compat
from slang_inductor.lowering.ops.gathers import loops
from slang_inductor.lowering.ops.gathers.loops import WrittenKernel
from slang_inductor.lowering.ops.matrices.operands import DTYPES, Operand, Position, is_less

_SMALL_WINDOW = 9
_MOST_TAPS_AT_ONCE = 7
_STRIPS = range(4, 8)  # Each element of one takes a register for each lane.


def _is_covered(x: Any, weight: Any, stride: Position, transposed: bool, groups: Any) -> bool:
    sizes = weight.get_size()
    if transposed or x.get_dtype() not in DTYPES or loops.is_empty(x) or sizes[1] != 1:
        return False
    guard, device = V.graph.sizevars.guard_int, context.current().describe(x.get_device())
    channels = guard(sizes[0])
    if (
        device.serial
        or channels != guard(groups)
        or channels * x.get_dtype().itemsize % WIDEST_ACCESS
    ):
        return False
    if guard(stride[-1]) > 2 or (guard(stride[-1]) > 1 and guard(sizes[-1]) > _MOST_TAPS_AT_ONCE):
        return False
    node = V.graph.current_node
    example = node.args[node.target is not torch.ops.aten.convolution.default].meta["val"]
    # A vendor's kernel takes the channels first too, and saves the passes that would turn them.
    is_turned = (V.graph.layout_opt and len(sizes) == 4) or example.stride(1) == 1
    return bool(is_turned or not device.has_vendor_library)


class _Windows:
    def __init__(self, weight: Any, *settings: Position) -> None:
        guard = V.graph.sizevars.guard_int
        self.channels, _, *self.taps = map(guard, weight.get_size())
        rank = len(self.taps)
        self.stride, self.padding, self.dilation = (
            [*map(guard, [*each] * rank)][:rank] for each in settings
        )
        self.pieces = -(-self.taps[-1] // _MOST_TAPS_AT_ONCE)
        self.piece = -(-self.taps[-1] // self.pieces)
        """A long line of taps is taken in pieces of this length."""
        self.tap_axes = {f"tap{n}": size for n, size in enumerate(self.taps[:-1])}
        self.tap_axes["piece"] = self.pieces

    def _source(
        self, axis: int, at: Any, tap: Any, backwards: bool
    ) -> tuple[Any, list[Any]] | None:
        """What a tap reads for a result, on what conditions. Backwards, the taps are reversed."""
        stride, padding, dilation = self.stride[axis], self.padding[axis], self.dilation[axis]
        if not backwards:
            return at * stride + tap * dilation - padding, []
        # Inductor simplifies a division as if no term were negative.
        lift = (self.taps[axis] - 1) * dilation
        scaled = sympy.sympify(at + tap * dilation + padding + lift * (stride - 1))
        constant, rest = scaled.as_coeff_Add()
        if (rest / stride).is_integer:
            return None if constant % stride else (rest / stride + constant // stride - lift, [])
        return FloorDiv(scaled, stride) - lift, [is_less(ModularIndexing(scaled, 1, stride), 1)]

    def read(
        self, x: Operand, outer: Position, place: Position, taps: Position, backwards: bool = False
    ) -> Any:
        """None if the tap never meets an element."""
        sources, tests = [], []
        for axis, pair in enumerate(zip(place, taps, strict=True)):
            if (found := self._source(axis, *pair, backwards)) is None:
                return None
            source = sympy.sympify(found[0])
            tests += [*found[1], *([] if source.is_nonnegative else [is_less(-1, source)])]
            tests.append(is_less(source, x.size[2 + axis]))
            sources.append(source)
        return loops.masked(tests, lambda: x.load([*outer, *sources]))

    def strip(self, length: sympy.Expr, multiple: int = 1) -> int:
        """The length with the fewest loads and products for a whole line."""
        line = compat.size_hint(length)
        lengths = (each for each in _STRIPS if each % multiple == 0)
        return min(lengths, key=lambda each: -(-line // each) * (each + 2))

    def apply(self, given: Any, weight: Any, bias: Any, space: Position, backwards: bool) -> Any:
        x, rank = Operand(loops.with_channels_last(given)), len(space)
        weight = lowering.rev(weight, [*range(2, 2 + rank)]) if backwards else weight
        turned = lowering.permute(weight, [1, *range(2, 2 + rank), 0])
        w = Operand(ir.ExternKernel.require_contiguous(turned))
        b = bias and Operand(bias)
        size = [x.size[0], sympy.Integer(self.channels), *space]
        fuses = all(map(lowering.is_pointwise_use, V.graph.current_node.users))
        if backwards or not fuses or math.prod(self.taps) > _SMALL_WINDOW:
            return self._in_strips(x, w, b, size, backwards)

        def window(index: Position) -> Any:
            every = itertools.product(*map(range, self.taps))
            total = loops.weighted_sum(
                (self.read(x, index[:2], index[2:], taps), w.load([0, *taps, index[1]]))
                for taps in every
            )
            return total + b.load(index[1:2]) if b else total

        return loops.with_channels_last(loops.pointwise(given, size, window))

    def _in_strips(self, x: Operand, w: Operand, b: Any, size: Position, backwards: bool) -> Any:
        item, channels, *lines, length = size
        strip = self.strip(length, self.stride[-1] if backwards else 1)
        reduced = {name: count for name, count in self.tap_axes.items() if count > 1}

        def body(kernel: WrittenKernel, _: Any) -> None:
            item, *line, start, channel = kernel.axes.parallel
            named = {axis.name: axis for axis in kernel.axes.reduced}
            *taps, piece = (named.get(name, sympy.S.Zero) for name in self.tap_axes)

            def factors(at: sympy.Expr, step: int) -> tuple[Any, Any]:
                tap = [*taps, piece * self.piece + step]
                value = self.read(x, [item, channel], [*line, at], tap, backwards)
                if (self.pieces - 1) * self.piece + step < self.taps[-1]:
                    return value, w.load([0, *tap, channel])
                is_tap = is_less(tap[-1], self.taps[-1])
                factor = loops.masked([is_tap], lambda: w.load([0, *tap, channel]))
                return ops.where(is_tap, value, 0.0), factor

            totals = {}
            for at in (start * strip + step for step in range(strip)):
                pairs = (factors(at, step) for step in range(self.piece))
                total = loops.weighted_sum(pair for pair in pairs if pair[0] is not None)
                total = loops.number(0, torch.float32) if total is None else total
                totals[at] = _summed(total) if reduced else total
            for at, total in totals.items():
                total = total + b.load([channel]) if b else total
                kernel.store([item, channel, *line, at], total, _within(at, length, strip))

        axes = {"item": item, **{f"line{n}": count for n, count in enumerate(lines)}}
        axes |= {"strip": CeilDiv(length, strip), "channel": channels}
        rank = len(size)
        strides = ir.FlexibleLayout.stride_ordered(size, [rank - 1, 0, *range(rank - 2, 0, -1)])
        layout = ir.FixedLayout(x.layout.device, x.layout.dtype, size, strides)
        reads = [each.name for each in (x, w, b) if each]
        return WrittenKernel(axes, reduced, reads, [layout], body).tensors()[0]

    def weight_gradient(self, gradient: Any, given: Any, example: torch.Tensor) -> Any:
        y, x = (Operand(loops.with_channels_last(each)) for each in (gradient, given))
        items, channels, *lines, length = y.size
        strip = self.strip(length)

        def body(kernel: WrittenKernel, _: Any) -> None:
            (*taps, piece, channel), (item, *line, start) = (
                kernel.axes.parallel,
                kernel.axes.reduced,
            )

            def factors(at: sympy.Expr, tap: sympy.Expr) -> tuple[Any, Any]:
                tests = _within(at, length, strip)
                value = self.read(x, [item, channel], [*line, at], [*taps, tap])
                factor = loops.masked(tests, lambda: y.load([item, channel, *line, at]))
                return ops.where(tests[0], value, 0.0) if tests else value, factor

            places = [start * strip + step for step in range(strip)]
            totals = {
                tap: _summed(loops.weighted_sum(factors(at, tap) for at in places))
                for tap in (piece * self.piece + step for step in range(self.piece))
            }
            for tap, total in totals.items():
                tests = _within(tap, self.taps[-1], self.piece)
                kernel.store([channel, 0, *taps, tap], total, tests)

        reduced = {"item": items, **{f"line{n}": count for n, count in enumerate(lines)}}
        reduced["strip"] = CeilDiv(length, strip)
        layout, axes = (
            ir.FallbackKernel.tensor_to_layout(example),
            self.tap_axes | {"channel": channels},
        )
        return WrittenKernel(axes, reduced, [y.name, x.name], [layout], body).tensors()[0]


def _summed(term: Any) -> Any:
    return ops.reduction(torch.float32, torch.float32, "sum", term)


def _within(at: sympy.Expr, length: Any, strip: int) -> list[Any]:
    """The test that `at` needs, if its place in the last strip may be past the end."""
    length, step = sympy.sympify(length), at.as_coeff_Add()[0]
    is_safe = step == 0 or (length.is_Integer and step <= (length - 1) % strip)
    return [] if is_safe else [is_less(at, length)]


def convolve(
    x: Any,
    weight: Any,
    bias: Any,
    stride: Position,
    padding: Position,
    dilation: Position,
    transposed: bool,
    _: Position,
    groups: Any,
) -> Any:
    """Returns None for any other convolution."""
    if not _is_covered(x, weight, stride, transposed, groups):
        return None
    space = ir.convert_shape_to_inductor(V.graph.current_node.meta["val"].shape[2:])
    return _Windows(weight, stride, padding, dilation).apply(x, weight, bias, space, False)


def gradients(
    gradient: Any,
    x: Any,
    weight: Any,
    _: Any,
    stride: Position,
    padding: Position,
    dilation: Position,
    transposed: bool,
    __: Position,
    groups: Any,
    wanted: Sequence[bool],
) -> list[Any] | None:
    if not _is_covered(x, weight, stride, transposed, groups):
        return None
    windows, space = _Windows(weight, stride, padding, dilation), x.get_size()[2:]
    gradient, examples = loops.with_channels_last(gradient), V.graph.current_node.meta["val"]
    return [
        windows.apply(gradient, weight, None, space, True) if wanted[0] else None,
        windows.weight_gradient(gradient, x, examples[1]) if wanted[1] else None,
        lowering.sum_(gradient, [0, *range(2, 2 + len(space))]) if wanted[2] else None,
    ]
