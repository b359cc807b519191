"""`grid_sample` in two and three dimensions, and its gradients.

With many channels and samples, the image is read and its gradient is summed with the channels side
by side. One wide load, or one wide atomic add, then serves several.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import ir_dataclass, sympy_product
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import CeilDiv, Min

from slang_inductor.lowering import context
from slang_inductor.lowering.inductor import compat
from slang_inductor.lowering.ops.gathers import loops
from slang_inductor.lowering.ops.gathers.loops import number
from slang_inductor.lowering.ops.matrices.operands import Position, is_less

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_MANY_CHANNELS = 4
_MOST_ADDS_OF_A_THREAD = 16
_FAR, _OUTSIDE = 2.0**30, -100.0


def check(x: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, rank: int) -> None:
    def require(condition: Any, rule: str) -> None:
        shapes = f"an input of shape {[*x.shape]} and a grid of shape {[*grid.shape]}"
        torch._check(condition, lambda: f"grid_sample takes {rule}. It got {shapes}.")

    require(x.dim() == grid.dim() == rank + 2, f"tensors of {rank + 2} dimensions")
    require(x.device == grid.device, "tensors on one device")
    require(x.dtype is grid.dtype and x.is_floating_point(), "tensors of one floating-point dtype")
    require(x.size(0) == grid.size(0), "a grid for each item of the batch")
    require(grid.size(-1) == rank, f"{rank} coordinates for each sample")
    for size in x.shape[2:]:
        require(size > 0, "an input that is not empty in space")
    require(padding in range(3), "one of three padding modes")
    require(mode in range(3 if rank == 2 else 2), "bilinear, nearest or, in 2-D, bicubic sampling")


class _Tap(NamedTuple):
    """One element along one axis."""

    at: Any
    weight: Any
    slope: Any
    """The weight's derivative by the grid's coordinate."""


class _Sampler:
    def __init__(self, x: Any, grid: Any, mode: int, padding: int, aligned: bool) -> None:
        self.mode, self._padding, self._aligned = mode, padding, aligned
        self.batch, self.channels, *self.space = x.get_size()
        self.samples = grid.get_size()[1:-1]
        self.dtype = loops.computed(x.get_dtype())
        self.taps = (2, 1, 4)[mode] ** len(self.space)
        grid.realize_hint()
        self._coordinate = grid.make_loader()

    @property
    def turns_channels(self) -> bool:
        """Whether a pass that puts the channels last pays for itself."""
        reads, pixels = sympy_product(self.samples) * self.taps, sympy_product(self.space)
        channels, reads, pixels = map(compat.size_hint, (self.channels, reads, pixels))
        is_wide = channels % _MANY_CHANNELS == 0 or channels > 4 * _MANY_CHANNELS
        return is_wide and reads >= 2 * pixels

    def image(self, x: Any) -> Callable[[Position, Position, Sequence[_Tap]], Any]:
        """Returns a load from an item and a channel, and a corner. It is zero outside."""
        x = loops.with_channels_last(x) if self.turns_channels else x
        x.realize_hint()
        load = x.make_loader()

        def element(outer: Position, place: Position, taps: Sequence[_Tap]) -> Any:
            axes = zip(taps, self.space, strict=True)
            tests = (ops.ge(t.at, 0) & ops.lt(t.at, number(size, torch.int32)) for t, size in axes)
            return loops.masked(tests, lambda: load([*outer, *place]))

        return element

    def axes(self, item: sympy.Expr, sample: Position) -> list[list[_Tap]]:
        """The grid names the last axis first."""
        which = map(sympy.Integer, reversed(range(len(self.space))))
        given = (self._coordinate([item, *sample, each]) for each in which)
        return [self._taps(*pair) for pair in zip(given, self.space, strict=True)]

    def _taps(self, given: Any, size: sympy.Expr) -> list[_Tap]:
        span = number(size - 1 if self._aligned else size, self.dtype)
        slope = span * number(0.5, self.dtype)
        place = (given + 1.0) * slope if self._aligned else (given + 1.0) * slope - 0.5
        if self.mode != _CUBIC:
            place, slope = self._padded(place, slope, size)
        place = ops.where(ops.lt(ops.abs(place), _FAR), place, _OUTSIDE)
        if self.mode == _NEAREST:
            return [_Tap(ops.to_dtype(ops.round(place), torch.int32), None, None)]
        first = ops.floor(place)
        fraction = place - first
        if self.mode == _LINEAR:
            at = ops.to_dtype(first, torch.int32)
            return [_Tap(at, ops.sub(1.0, fraction), -slope), _Tap(at + 1, fraction, slope)]
        places = (self._padded(first + float(step), slope, size)[0] for step in range(-1, 3))
        every = zip(places, loops.cubic_weights(fraction), _cubic_slopes(fraction), strict=True)
        return [_Tap(ops.to_dtype(at, torch.int32), w, rise * slope) for at, w, rise in every]

    def _padded(self, place: Any, slope: Any, size: sympy.Expr) -> tuple[Any, Any]:
        if self._padding == _ZEROS:
            return place, slope
        last = number(size - 1, self.dtype)
        if self._padding == _REFLECTION:
            edge, span = (0.0, last) if self._aligned else (-0.5, number(size, self.dtype))
            distance = ops.abs(place - edge)
            flips = ops.floor(distance / span)
            rest, is_even = ops.fmod(distance, span), ops.eq(ops.floor(flips * 0.5) * 2.0, flips)
            slope = ops.where(ops.eq(is_even, ops.ge(place, edge)), slope, -slope)
            place = ops.where(is_even, rest, span - rest) + edge
        is_past_first, is_past_last = ops.gt(place, 0.0), ops.ge(place, last)
        slope = ops.where(is_past_first & ops.lt(place, last), slope, 0.0)
        return ops.where(is_past_last, last, ops.where(is_past_first, place, 0.0)), slope

    def corners(self, axes: Sequence[Sequence[_Tap]]) -> Iterator[tuple[Position, Sequence[_Tap]]]:
        places = [
            [loops.position(tap.at, size) for tap in taps]
            for taps, size in zip(axes, self.space, strict=True)
        ]
        return zip(itertools.product(*places), itertools.product(*axes), strict=True)


def _cubic_slopes(fraction: Any) -> list[Any]:
    def near(distance: Any) -> Any:
        return (distance * 3.75 - 4.5) * distance

    def far(distance: Any) -> Any:
        return (distance * -2.25 + 7.5) * distance - 6.0

    return [
        far(fraction + 1.0),
        near(fraction),
        -near(ops.sub(1.0, fraction)),
        -far(ops.sub(2.0, fraction)),
    ]


def _product(factors: Sequence[Any]) -> Any:
    return None if factors[0] is None else functools.reduce(operator.mul, factors)


def _is_left_to_aten(x: Any) -> bool:
    return context.current().describe(x.get_device()).serial


def _arranged(item: Any, channel: Any, space: Position, turns: bool) -> list[Any]:
    return [item, *space, channel] if turns else [item, channel, *space]


def _parted(index: Position, turns: bool) -> tuple[Any, Any, Position]:
    """Undoes `_arranged`."""
    return (index[0], index[-1], index[1:-1]) if turns else (index[0], index[1], index[2:])


def _upright(tensor: Any, turns: bool) -> Any:
    last = len(tensor.get_size()) - 1
    return lowering.permute(tensor, [0, last, *range(1, last)]) if turns else tensor


@ir_dataclass
class _Samples(ir.Pointwise):
    def has_large_inner_fn(self, threshold: int | None = None) -> bool:
        """Inductor would store them for their count of ops, even if one sum is their only use."""
        return False


def sample(x: Any, grid: Any, mode: int, padding: int, aligned: bool) -> Any:
    if _is_left_to_aten(x):
        return None
    sampler = _Sampler(x, grid, mode, padding, aligned)
    if loops.is_empty(x, grid):
        return loops.zeros(x, [sampler.batch, sampler.channels, *sampler.samples])
    image, turns = sampler.image(x), sampler.turns_channels

    def sampled(index: Position) -> Any:
        item, channel, where = _parted(index, turns)
        return loops.weighted_sum(
            (image([item, channel], place, taps), _product([tap.weight for tap in taps]))
            for place, taps in sampler.corners(sampler.axes(item, where))
        )

    ranges = _arranged(sampler.batch, sampler.channels, sampler.samples, turns)
    kind = {"device": x.get_device(), "dtype": x.get_dtype()}
    return _upright(_Samples.create(**kind, inner_fn=sampled, ranges=ranges), turns)


def gradients(
    gradient: Any, x: Any, grid: Any, mode: int, padding: int, aligned: bool, wanted: Sequence[bool]
) -> Any:
    if _is_left_to_aten(x):
        return None
    if wanted[0] and torch.are_deterministic_algorithms_enabled():
        reason = "ours adds in no fixed order, and deterministic algorithms are on"
        context.current().fallback_reasons[V.graph.current_node.target.overloadpacket] = reason
        return None
    sampler, is_empty = _Sampler(x, grid, mode, padding, aligned), loops.is_empty(gradient)
    of_image = loops.zeros(x, x.get_size()) if wanted[0] else None
    of_grid = loops.zeros(grid, grid.get_size())
    has_slopes = wanted[1] and mode != _NEAREST and not is_empty
    if has_slopes:
        gradient.realize_hint()
        of_grid = _grid_gradient(sampler, gradient, x)
    if wanted[0] and not is_empty:
        of_image = lowering.to_dtype(_image_gradient(sampler, gradient), x.get_dtype())
    return [of_image, of_grid]


def _grid_gradient(sampler: _Sampler, gradient: Any, x: Any) -> Any:
    image, load = sampler.image(x), gradient.make_loader()

    def term(axis: int, outer: Position, inner: Position) -> Any:
        item, *where = outer
        rise = loops.weighted_sum(
            (
                image([item, *inner], place, taps),
                _product([t.slope if n == axis else t.weight for n, t in enumerate(taps)]),
            )
            for place, taps in sampler.corners(sampler.axes(item, where))
        )
        return rise * load([item, *inner, *where])

    ranges, depth = [sampler.batch, *sampler.samples], [sampler.channels]
    sums = [
        loops.sum_over(x, ranges, depth, functools.partial(term, axis), sampler.dtype)
        for axis in reversed(range(len(sampler.space)))
    ]
    for each in sums:  # One kernel makes all, and reads the image once.
        each.realize()
    stacked = lowering.pointwise_cat([lowering.unsqueeze(each, -1) for each in sums], len(ranges))
    return lowering.to_dtype(stacked, x.get_dtype())


def _by_parity(taps: Sequence[_Tap]) -> Sequence[_Tap]:
    """Of two, the even one comes first. So an element keeps its place from one cell to the next."""
    if len(taps) != 2:
        return taps
    is_even = ops.eq(ops.bitwise_and(taps[0].at, number(1, torch.int32)), 0)
    pairs = taps, taps[::-1]
    return [
        _Tap(*(ops.where(is_even, *both) for both in zip(*pair, strict=True))) for pair in pairs
    ]


def _image_gradient(sampler: _Sampler, gradient: Any) -> Any:
    """A thread takes a run of samples. Neighbours that touch one element share its atomic add."""
    turns, load = sampler.turns_channels, gradient.make_loader()
    *lines, length = sampler.samples
    run = max(min(_MOST_ADDS_OF_A_THREAD // sampler.taps, 4), 1) if turns else 1
    run = run if sampler.mode != _CUBIC and compat.size_hint(length) >= 4 * run else 1
    is_ragged = not V.graph.sizevars.statically_known_multiple_of(length, run)

    def corners(item: Any, sample: Position) -> list[Sequence[_Tap]]:
        axes = sampler.axes(item, sample)
        return [*itertools.product(*(map(_by_parity, axes) if run > 1 else axes))]

    def adds(index: Position) -> Iterator[tuple[Position, Any]]:
        item, channel, (*line, start) = _parted(index, turns)
        steps = [start * run + step for step in range(run)]
        samples = [[*line, Min(at, length - 1) if is_ragged else at] for at in steps]
        cells = [corners(item, each) for each in samples]
        carried: dict[int, tuple[Any, Any]] = {}
        for step, cell in enumerate(cells):
            value = load([item, channel, *samples[step]])
            if is_ragged and step:
                value = ops.where(is_less(steps[step], length), value, 0.0)
            for corner, taps in enumerate(cell):
                weight, places = _product([tap.weight for tap in taps]), [tap.at for tap in taps]
                share = value if weight is None else value * weight
                if step:
                    joins, earlier = carried[corner]
                    share = ops.where(joins, share + earlier, share)
                if step + 1 < run:
                    both = zip(taps, cells[step + 1][corner], strict=True)
                    joins = functools.reduce(operator.and_, (ops.eq(a.at, b.at) for a, b in both))
                    carried[corner], places[0] = (joins, share), ops.where(joins, -1, places[0])
                place = [*map(loops.position, places, sampler.space)]
                yield _arranged(item, channel, place, turns), share

    size = _arranged(sampler.batch, sampler.channels, sampler.space, turns)
    ranges = _arranged(sampler.batch, sampler.channels, [*lines, CeilDiv(length, run)], turns)
    return _upright(loops.added_up(gradient, size, ranges, adds), turns)


LOWERINGS: dict[object, Callable[..., Any]] = {
    torch.ops.aten.grid_sampler_2d.default: sample,
    torch.ops.aten.grid_sampler_3d.default: sample,
    torch.ops.aten.grid_sampler_2d_backward.default: gradients,
    torch.ops.aten.grid_sampler_3d_backward.default: gradients,
}
