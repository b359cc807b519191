"""Convolutions of any rank, and their gradients, as products whose operands gather windows."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.lowering.ops.matrices.operands import Operand, Position, is_less, summed

aten = torch.ops.aten

# A result with so many in a group has its channels side by side, for the next convolution's loads.
_WIDE_CHANNELS = 8


@dataclass(frozen=True)
class _Axis:
    stride: int
    padding: int
    dilation: int

    def source(self, output: sympy.Expr, tap: sympy.Expr) -> sympy.Expr:
        return output * self.stride + tap * self.dilation - self.padding


class _Channelled(Operand):
    """Its second dimension has the channels of `groups` groups."""

    def __init__(self, tensor: Any, groups: int) -> None:
        rank = len(tensor.get_size())
        self.channels = V.graph.sizevars.guard_int(tensor.get_size()[1]) // groups
        if self.channels * tensor.get_dtype().itemsize % WIDEST_ACCESS == 0:
            order = [rank - 1, 0, *range(rank - 2, 0, -1)]
            tensor = ir.ExternKernel.require_stride_order(tensor, order)
        super().__init__(tensor)
        self.channels_last = self.layout.stride[1] == 1 and self.size[1] != 1
        self.space = self.size[2:]

    def contains(self, place: Position, more: Sequence[Any] = ()) -> Any:
        """Whether `place` lies inside, and `more` conditions hold."""
        tests = [*more]
        for at, size in zip(place, self.space, strict=True):
            tests += [] if at.is_nonnegative else [is_less(-1, at)]
            tests += [is_less(at, size)]
        return functools.reduce(operator.and_, tests)

    def masked(self, outer: Position, place: Position, mask: Any) -> Any:
        return ops.masked(mask, lambda: self.load([*outer, *place]), 0.0)


def _arranged(channels: Position, space: Position, last: bool) -> list[sympy.Expr]:
    return [*space, *channels] if last else [*channels, *space]


def _parted(position: Position, count: int, last: bool) -> tuple[Position, Position]:
    """Undoes `_arranged`, for so many channel dimensions."""
    return (position[-count:], position[:-count]) if last else (position[:count], position[count:])


def _as_tensor(result: Any, first: Any, channels: Any, space: Position, last: bool) -> Any:
    result = lowering.view(result, [first, *_arranged([channels], space, last)])
    rank = 2 + len(space)
    return lowering.permute(result, [0, rank - 1, *range(1, rank - 1)]) if last else result


class _Convolution:
    """The weight has each group's output channels, their input channels, and the taps."""

    def __init__(
        self, weight: Any, stride: Position, padding: Position, dilation: Position, groups: Any
    ) -> None:
        guard = V.graph.sizevars.guard_int
        self.groups = guard(groups)
        outputs, self.inputs, *self.taps = map(guard, weight.get_size())
        self.outputs = outputs // self.groups
        repeated = ([*each] * len(self.taps) for each in (stride, padding, dilation))
        self.axes = [_Axis(*map(guard, each)) for each in zip(*repeated, strict=False)]
        del self.axes[len(self.taps) :]

    def _window(self, x: _Channelled, outer: Position, output: Position, taps: Position) -> Any:
        place = [a.source(*pair) for a, *pair in zip(self.axes, output, taps, strict=True)]
        padded = any(axis.padding for axis in self.axes)
        return x.masked(outer, place, x.contains(place)) if padded else x.load([*outer, *place])

    def _widened(self, tensor: Any) -> Any:
        """A few channels, such as an image's, are padded with zeros so that loads are wide."""
        overlap = any(taps > axis.stride for taps, axis in zip(self.taps, self.axes, strict=True))
        lanes = WIDEST_ACCESS // tensor.get_dtype().itemsize
        if self.groups > 1 or self.outputs < 4 * lanes or not (overlap and 1 < self.inputs < lanes):
            return tensor
        return lowering.constant_pad_nd(tensor, [0, 0] * len(self.taps) + [0, lanes - self.inputs])

    def forward(self, source: Any, weight: Any, space: Position) -> Any:
        x, w = (
            _Channelled(self._widened(source), self.groups),
            _Channelled(self._widened(weight), 1),
        )
        last = self.outputs >= _WIDE_CHANNELS or x.channels_last

        def factors(outer: Position, inner: Position) -> tuple[Any, Any]:
            (group, own), place = _parted(outer[1:], 2, last)
            (channel,), taps = _parted(inner, 1, x.channels_last)
            window = self._window(x, [outer[0], group * self.inputs + channel], place, taps)
            return window, w.load([group * self.outputs + own, channel, *taps])

        ranges = [x.size[0], *_arranged(_sizes(self.groups, self.outputs), space, last)]
        depth = _arranged(_sizes(x.channels), _sizes(*self.taps), x.channels_last)
        result = summed(ranges, depth, factors)
        return _as_tensor(result, x.size[0], self.groups * self.outputs, space, last)

    def transposed(self, gradient: Any, weight: Any, space: Position) -> Any:
        """The input's gradient. Each axis is cut into phases, which only some of the taps reach."""
        y, w = _Channelled(gradient, self.groups), _Channelled(weight, 1)
        last = self.inputs >= _WIDE_CHANNELS or y.channels_last
        cuts = [_Phases(*each) for each in zip(self.axes, space, self.taps, strict=True)]
        has_gaps = not all(cut.tiles(count) for cut, count in zip(cuts, y.space, strict=True))

        def factors(outer: Position, inner: Position) -> tuple[Any, ...]:
            (group, own), place = _parted(outer[1:], 2, last)
            (channel,), steps = _parted(inner, 1, y.channels_last)
            found = zip(cuts, place[::2], place[1::2], steps, strict=True)
            outputs, taps, tests = zip(*(cut.meet(*rest) for cut, *rest in found), strict=True)
            channel += group * self.outputs
            meets = y.contains(outputs, [*filter(None, tests)])
            value = y.masked([outer[0], channel], outputs, meets)
            if any(cut.taps % cut.count for cut in cuts):
                is_tap = w.contains(taps)
                return value, w.masked([channel, own], taps, is_tap), meets & is_tap
            factor = w.load([channel, own, *taps])
            return (value, factor, meets) if has_gaps else (value, factor)

        places = [size for cut in cuts for size in cut.ranges]
        ranges = [y.size[0], *_arranged(_sizes(self.groups, self.inputs), places, last)]
        steps = _sizes(*(cut.steps for cut in cuts))
        result = summed(ranges, _arranged(_sizes(self.outputs), steps, y.channels_last), factors)
        return _as_tensor(result, y.size[0], self.groups * self.inputs, space, last)

    def weight_gradient(self, gradient: Any, source: Any) -> Any:
        y, x = _Channelled(gradient, self.groups), _Channelled(self._widened(source), self.groups)

        def factors(outer: Position, inner: Position) -> tuple[Any, Any]:
            (group, own), (item, *place) = outer[:2], inner
            (channel,), taps = _parted(outer[2:], 1, x.channels_last)
            window = self._window(x, [item, group * self.inputs + channel], place, taps)
            return y.load([item, group * self.outputs + own, *place]), window

        taps = _sizes(*self.taps)
        ranges = _sizes(self.groups, self.outputs)
        ranges += _arranged(_sizes(x.channels), taps, x.channels_last)
        result = summed(ranges, [y.size[0], *y.space], factors)
        result = _as_tensor(result, self.groups * self.outputs, x.channels, taps, x.channels_last)
        return lowering.slice_(result, 1, 0, self.inputs)


class _Phases:
    """Splits an input's position into a multiple of the stride and a phase, where that is exact."""

    def __init__(self, axis: _Axis, size: sympy.Expr, taps: int) -> None:
        self.axis, self.taps = axis, taps
        exact = axis.dilation == 1 and size.is_Integer and size % axis.stride == 0
        self.count = axis.stride if exact else 1
        self.ranges = [size / self.count, sympy.Integer(self.count)]
        self.steps = -(-taps // self.count)

    def tiles(self, windows: sympy.Expr) -> bool:
        """Whether so many windows lie side by side and cover the input, each position once."""
        abut = self.taps == self.count == self.axis.stride and not self.axis.padding
        return abut and V.graph.sizevars.statically_known_equals(self.ranges[0], windows)

    def meet(
        self, multiple: sympy.Expr, phase: sympy.Expr, step: sympy.Expr
    ) -> tuple[sympy.Expr, sympy.Expr, Any]:
        """The output and the tap of one step, and any condition on which they meet the input."""
        stride, padding, dilation = self.axis.stride, self.axis.padding, self.axis.dilation
        if self.count > 1:
            tap = ModularIndexing(phase + padding, 1, stride) + step * stride
            return multiple + FloorDiv(phase + padding, stride) - step, tap, None
        # Inductor simplifies a division as if no term were negative, so the taps run backwards.
        lift = (self.taps - 1) * dilation
        scaled = multiple + step * dilation + padding + lift * (stride - 1)
        test = is_less(ModularIndexing(scaled, 1, stride), 1) if stride > 1 else None
        return FloorDiv(scaled, stride) - lift, self.taps - 1 - step, test


def _sizes(*numbers: int) -> list[sympy.Expr]:
    return [*map(sympy.Integer, numbers)]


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
    space = ir.convert_shape_to_inductor(V.graph.current_node.meta["val"].shape[2:])
    convolution = _Convolution(weight, stride, padding, dilation, groups)
    result = (convolution.transposed if transposed else convolution.forward)(x, weight, space)
    if bias is not None:
        result = lowering.add(result, lowering.view(bias, [-1, *[1] * len(space)]))
    return result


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
) -> list[Any]:
    convolution = _Convolution(weight, stride, padding, dilation, groups)
    space = x.get_size()[2:]
    backwards = convolution.forward if transposed else convolution.transposed
    return [
        backwards(gradient, weight, space) if wanted[0] else None,
        convolution.weight_gradient(*(gradient, x)[:: -1 if transposed else 1])
        if wanted[1]
        else None,
        lowering.sum_(gradient, [0, *range(2, 2 + len(space))]) if wanted[2] else None,
    ]
