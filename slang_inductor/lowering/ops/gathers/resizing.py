"""`interpolate`, with and without antialiasing. Its gradient is a gather too.

Along one axis, output o lies at (slope * o + shift) / unit among the inputs, and meets those that
are nearer than reach / unit. These are whole numbers, so both directions find a window's first
element by an exact division, and no address depends on a float. Weights use eager's arithmetic.
"""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import lowering
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V, ops
from torch._prims_common import suggest_memory_format
from torch.utils._sympy.functions import FloorDiv, Max, Min, PythonMod

from slang_inductor.lowering import context
from slang_inductor.lowering.ops.gathers import loops
from slang_inductor.lowering.ops.gathers.loops import number
from slang_inductor.lowering.ops.matrices.operands import Operand, Position

aten = torch.ops.aten

_MOST_TERMS = 36  # With more for each element, the axes get a pass each.

# By the name of ATen's op. Its gradient's has "_backward" after that.
FILTERS = {
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "smooth linear",
    "_upsample_bicubic2d_aa": "smooth cubic",
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest exact" for rank in (1, 2, 3)},
}

# ATen's own gradients cannot be traced with symbolic sizes. A factor of zero stands for none.
loops.library.define(
    "resize_gradient(Tensor gradient, SymInt[] space, str filter, bool aligned, float[] factors)"
    " -> Tensor"
)
gradient_op = torch.ops.slang_vulkan.resize_gradient.default


@torch.library.register_fake(gradient_op, lib=loops.library)
def _(gradient: torch.Tensor, space: Sequence[int], *_: Any) -> torch.Tensor:
    size, layout = [*gradient.shape[:2], *space], suggest_memory_format(gradient)
    return torch.empty(size, dtype=gradient.dtype, device=gradient.device, memory_format=layout)


def _floor(term: sympy.Expr, constant: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
    """Of (term + constant) / divisor. Inductor simplifies as if no term were negative."""
    return FloorDiv(term + PythonMod(constant, divisor), divisor) + FloorDiv(constant, divisor)


def _whole(position: sympy.Expr) -> Any:
    """Positions are clamped as values. In an index, sympy would take seconds over each clamp."""
    return number(position, torch.int32)


def _ceiling(dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
    return FloorDiv(dividend + divisor - 1, divisor)


class _Tap(NamedTuple):
    at: sympy.Expr
    weight: Any
    tests: Sequence[Any] = ()
    """Unless these hold, the element is not read. It may be past an end, or NaN."""


class _Window(NamedTuple):
    """How one axis of a result is made."""

    size: sympy.Expr
    count: sympy.Expr
    tap: Callable[[sympy.Expr, sympy.Expr], _Tap]
    """Takes a result's position, and a step below the count."""


class _Axis:
    def __init__(
        self, like: Any, inputs: Any, outputs: Any, filter: str, aligned: bool, factor: float
    ) -> None:
        self._like, self._filter, self._aligned = like, filter, aligned
        self._inputs, self._outputs = above, below = [*map(sympy.sympify, (inputs, outputs))]
        self._dtype, self._factor = loops.computed(like.get_dtype()), 0 if aligned else factor
        if aligned:
            above, below = (above - 1) * Min(below - 1, 1), Max(below - 1, 1)
        elif factor:
            ratio = Fraction(factor).limit_denominator(2**24)
            above, below = map(sympy.Integer, (ratio.denominator, ratio.numerator))
        if above.is_Integer and below.is_Integer and above:
            above, below = (above / below).as_numer_denom()
        self._above, self._below = above, below
        """The scale, as a fraction."""
        self._smooths, self._radius = "smooth" in filter, 2 if "cubic" in filter else 1
        self._slope, self._unit = 2 * above, 2 * below
        self._shift = sympy.S.Zero if aligned and not self._smooths else above - below
        self._reach = 2 * self._radius * (Max(above, below) if self._smooths else below)

    def _scale(self) -> Any:
        if self._factor:
            return number(1 / self._factor, self._dtype)
        if self._above.is_Integer and self._below.is_Integer:
            return number(self._above / self._below, self._dtype)
        return ops.truediv(number(self._above, self._dtype), number(self._below, self._dtype))

    def _scaled(self, output: sympy.Expr, offset: float) -> Any:
        return (number(output, self._dtype) + offset) * self._scale()

    def _first_input(self, output: sympy.Expr) -> sympy.Expr:
        return _floor(self._slope * output, self._shift - self._reach, self._unit) + 1

    def _taps(self, output: sympy.Expr) -> list[tuple[Any, Any]]:
        """Without antialiasing. Those beyond an end repeat its element."""
        place = self._scaled(output, 0.0) if self._aligned else self._scaled(output, 0.5) - 0.5
        first, last = _whole(self._first_input(output)), _whole(self._inputs - 1)
        fraction = place - ops.to_dtype(first + (self._radius - 1), self._dtype)
        is_cubic = self._radius == 2
        weights = loops.cubic_weights(fraction) if is_cubic else [ops.sub(1.0, fraction), fraction]
        return [(ops.minimum(ops.maximum(first + n, 0), last), w) for n, w in enumerate(weights)]

    def _smooth_weight(self, output: sympy.Expr, source: Any) -> Any:
        """Before each output's are made to sum to one."""
        offset = ops.to_dtype(source, self._dtype) - self._scaled(output, 0.5) + 0.5
        distance = ops.abs(offset / ops.maximum(self._scale(), 1.0))
        weight = ops.sub(1.0, distance)
        if self._radius == 2:
            near = loops.cubic_within_one(distance, -0.5)
            weight = ops.where(ops.lt(distance, 1.0), near, loops.cubic_beyond_one(distance, -0.5))
        is_near = ops.lt(distance, float(self._radius))
        return ops.where(is_near & _is_within(source, self._inputs), weight, 0.0)

    @property
    def _smooth_count(self) -> sympy.Expr:
        return _ceiling(2 * self._reach, self._unit)

    def _weights(self) -> Callable[[sympy.Expr, Any], Any]:
        """Returns the weight of any input in any output."""

        def term(outer: Position, inner: Position) -> Any:
            return self._smooth_weight(outer[0], _whole(self._first_input(outer[0]) + inner[0]))

        def nearest(output: sympy.Expr, source: Any) -> Any:
            place = self._scaled(output, 0.5 if "exact" in self._filter else 0.0)
            chosen = ops.minimum(ops.to_dtype(place, torch.int32), _whole(self._inputs - 1))
            return ops.to_dtype(ops.eq(chosen, source), self._dtype)

        def plain(output: sympy.Expr, source: Any) -> Any:
            hits = (ops.where(ops.eq(at, source), w, 0.0) for at, w in self._taps(output))
            return functools.reduce(ops.add, hits)

        if not self._smooths:
            return nearest if "nearest" in self._filter else plain
        sums = loops.sum_over(self._like, [self._outputs], [self._smooth_count], term, self._dtype)
        total = sums.make_loader()
        return lambda output, source: self._smooth_weight(output, source) / total([output])

    def _tabulated(self, size: sympy.Expr, count: sympy.Expr, first: Any, weight: Any) -> _Window:
        """Weights that are costly are computed once, and not for each line of each image."""

        def entry(index: Position) -> Any:
            step, at = index
            return weight(at, _whole(first(at) + step))

        table = Operand(loops.pointwise(self._like, [count, size], entry, self._dtype))

        def tap(at: sympy.Expr, step: sympy.Expr) -> _Tap:
            share = table.load([step, at])
            return _Tap(first(at) + step, share, [ops.ne(share, 0.0)])

        return _Window(size, count, tap)

    def forward(self) -> _Window:
        if self._smooths:
            count, weights = self._smooth_count, self._weights()
            return self._tabulated(self._outputs, count, self._first_input, weights)

        def tap(at: sympy.Expr, step: sympy.Expr) -> _Tap:
            source, weight = self._taps(at)[int(step)]
            return _Tap(loops.position(source, self._inputs), weight)

        return _Window(self._outputs, sympy.Integer(2 * self._radius), tap)

    def backward(self) -> _Window:
        above, below, slope = self._above, self._below, Max(self._slope, 1)
        is_nearest = "nearest" in self._filter
        is_exact = above == 1 and below.is_Integer and int(below).bit_count() == 1
        if is_nearest and is_exact and _are_equal(self._inputs * below, self._outputs):
            return _Window(self._inputs, below, lambda at, step: _Tap(at * below + step, None))
        weight_of = self._weights()

        def first(source: sympy.Expr) -> sympy.Expr:
            if is_nearest:  # Rounding may move an output to a neighbour.
                return FloorDiv(source * below, above) - 1
            return _floor(self._unit * source, -self._reach - self._shift, slope) + 1

        def weight(source: sympy.Expr, output: Any) -> Any:
            found = weight_of(loops.position(output, self._outputs), _whole(source))
            return ops.where(_is_within(output, self._outputs), found, 0.0)

        count = _ceiling(below, above) + 2 if is_nearest else _ceiling(2 * self._reach, slope)
        return self._tabulated(self._inputs, count, first, weight)


def _is_within(position: Any, size: sympy.Expr) -> Any:
    return ops.ge(position, 0) & ops.lt(position, _whole(size))


def _are_equal(first: Any, second: Any) -> bool:
    return bool(V.graph.sizevars.statically_known_equals(first, second))


def _axes(
    like: Any, inputs: Position, outputs: Position, filter: str, aligned: bool, factors: Any
) -> list[_Axis]:
    """Where a size does not change, some of eager's kernels copy, whatever the factor is."""
    same = [*map(_are_equal, inputs, outputs)]
    if like.get_device().type == "cuda":
        same = [all(same) and "nearest" not in filter] * len(same)
    elif filter == "cubic" or "nearest" in filter:
        same = [False] * len(same)
    return [
        _Axis(like, before, after, filter, aligned, 0 if is_same else max(factor or 0, 0))
        for before, after, factor, is_same in zip(inputs, outputs, factors, same, strict=True)
    ]


def _moved(place: Position, dim: int, to: sympy.Expr) -> Position:
    return [*place[:dim], to, *place[dim + 1 :]]


def _in_one_pass(x: Any, windows: dict[int, _Window], dtype: torch.dtype) -> Any:
    x.realize_hint()
    load, size = x.make_loader(), x.get_size()

    def total(index: Position) -> Any:
        taps = {
            dim: [window.tap(index[dim], sympy.Integer(step)) for step in range(window.count)]
            for dim, window in windows.items()
        }

        def over(dims: Sequence[int], place: Position, tests: Sequence[Any]) -> Any:
            if not dims:
                return loops.masked(tests, lambda: load(place))
            dim, *inner = dims
            return loops.weighted_sum(
                (over(inner, _moved(place, dim, tap.at), [*tests, *tap.tests]), tap.weight)
                for tap in taps[dim]
            )

        return over([*windows], index, [])

    ranges = [windows[dim].size if dim in windows else own for dim, own in enumerate(size)]
    return loops.pointwise(x, ranges, total, dtype)


def _along(x: Any, dim: int, window: _Window) -> Any:
    dtype = loops.computed(x.get_dtype())
    if window.count.is_Integer and window.count <= _MOST_TERMS // 2:
        return _in_one_pass(x, {dim: window}, dtype)
    x.realize_hint()
    load, size = x.make_loader(), x.get_size()

    def term(outer: Position, inner: Position) -> Any:
        tap = window.tap(outer[dim], inner[0])
        value = loops.masked(tap.tests, lambda: load(_moved(outer, dim, tap.at)))
        return loops.weighted_sum([(value, tap.weight)])

    ranges = _moved(size, dim, window.size)
    return loops.sum_over(x, ranges, [window.count], term, dtype)


def _resized(x: Any, windows: Sequence[_Window]) -> Any:
    example, dtype = V.graph.current_node.args[0].meta["val"], x.get_dtype()
    if loops.is_empty(x):
        return loops.zeros(x, [*x.get_size()[:2], *(each.size for each in windows)])
    x.realize_hint()
    is_turned, by_dim = loops.has_channels_last(x, example), dict(enumerate(windows, 2))
    terms = sympy_product(each.count for each in windows)
    if terms.is_Integer and terms <= _MOST_TERMS:
        x = _in_one_pass(x, by_dim, dtype)
    else:
        for dim, window in by_dim.items():
            if dim > 2:
                x = loops.with_channels_last(x) if is_turned else x
                x.realize()
            x = _along(x, dim, window)
        x = lowering.to_dtype(x, dtype)
    return loops.with_channels_last(x) if is_turned else x


def resize(x: Any, outputs: Position, aligned: bool, *factors: Any, **named: Any) -> Any:
    if context.current().describe(x.get_device()).serial or not x.get_dtype().is_floating_point:
        return None
    op, inputs = V.graph.current_node.target, x.get_size()[2:]
    names = [each.name for each in op._schema.arguments[3 + len(factors) :]]
    every = [*factors, *map(named.get, names)]
    axes = _axes(x, inputs, outputs, FILTERS[op.overloadpacket.__name__], aligned, every)
    return _resized(x, [axis.forward() for axis in axes])


def gradient(given: Any, space: Position, filter: str, aligned: bool, factors: Any) -> Any:
    axes = _axes(given, space, given.get_size()[2:], filter, aligned, factors)
    return _resized(given, [axis.backward() for axis in axes])


LOWERINGS: dict[object, Callable[..., Any]] = {
    gradient_op: gradient,
    **{getattr(aten, op).default: resize for op, name in FILTERS.items() if "nearest" not in name},
}
