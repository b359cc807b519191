"""Cuts a sort into steps, each of which is one dispatch, and passes items on through scratch.

A sort is an `ir.Algorithm` whose axes are `position` in a row and `rank` in the result. Its operand
is an unsigned key, of which an option such as "16 bits" says how much is used. Its results are the
key and the position at each rank. A step is a sort too, with its name for an option:

| step    | further operands  | results                                                    |
|---------|-------------------|------------------------------------------------------------|
| network |                   | the same                                                   |
| select  | position          | the first few of each tile, one tile after another         |
| count   |                   | how many keys of each `tile` end in each `digit`           |
| move    | position, count   | all items, in the order of their keys' lowest digit        |
"""

from collections.abc import Sequence
from typing import NamedTuple

from slang_inductor.codegen.counts import ceil_div
from slang_inductor.codegen.passes import scratch
from slang_inductor.codegen.passes.flatten import flatten
from slang_inductor.codegen.passes.scratch import Scratch, Split
from slang_inductor.codegen.sorting.schedule import (
    DIGIT_BITS,
    DIGITS,
    SortBounds,
    Sorting,
    for_length,
)
from slang_inductor.ir import (
    Algorithm,
    Apply,
    Axis,
    Builder,
    Combiner,
    DType,
    Index,
    Kernel,
    Rewriter,
    Scalar,
    Scan,
    Scope,
    dtype_of,
)


class SortStep(NamedTuple):
    kernel: Kernel
    schedule: Sorting | None
    """A helper has none, and is an ordinary kernel."""


class _Table(NamedTuple):
    """A count for each row, tile and digit."""

    buffer: Scratch
    axes: tuple[Axis, Axis]
    place: Index


class _Items(NamedTuple):
    """Rows of keys and of positions in scratch. With no buffers, they are the kernel's own."""

    buffers: Sequence[Scratch]
    length: Index


class SortPlan:
    def __init__(self, kernel: Kernel, schedule: Sorting, bounds: SortBounds) -> None:
        self._flat = flat = flatten(kernel, {"row": [axis.name for axis in kernel.parallel]}, {})
        node = flat.algorithm
        assert node is not None
        self._node, self._split = node, Split()
        self._key_dtype = dtype_of(flat.values[node["key"]])
        self._bits = int(node.options[0].removesuffix(" bits"))
        self.steps: list[SortStep] = []
        given, wanted = (_Items((), axis.size) for axis in node.axes)
        if schedule.radix:
            self._plan_radix(schedule, given, wanted)
        elif schedule.selects:
            self._plan_selection(schedule, bounds, given, wanted)
        else:
            self._add_sort("network", schedule, given, wanted)
        self.scratch = self._split.scratch

    def _allocate(self, length: Index) -> _Items:
        dtypes = self._key_dtype, DType.UINT32
        return _Items(self._split.allocate(dtypes, self._flat.rows * length), length)

    def _plan_selection(
        self, schedule: Sorting, bounds: SortBounds, source: _Items, wanted: _Items
    ) -> None:
        longest = bounds.length
        while longest > schedule.tile:
            kept = self._allocate(source.length.ceil_div(schedule.tile) * bounds.ranks)
            self._add_sort("select", schedule, source, kept)
            source, longest = kept, ceil_div(longest, schedule.tile) * bounds.ranks
        self._add_sort("select", for_length(schedule, longest), source, wanted)

    def _plan_radix(self, schedule: Sorting, source: _Items, wanted: _Items) -> None:
        passes, tiles = self._bits // DIGIT_BITS, source.length.ceil_div(schedule.tile)
        counts = self._table(tiles, schedule.scanned)
        sums = self._table(tiles, schedule.scanned) if schedule.scanned else counts
        sides = [self._allocate(source.length) for _ in range(min(passes - 1, 2))]
        for target in (*(sides[at % 2] for at in range(passes - 1)), wanted):
            self._add_count(schedule, source, counts)
            if schedule.scanned:
                self._add_scan(counts, sums)
            self._add_sort("move", schedule, source, target, sums)
            source = target

    def _table(self, tiles: Index, is_scanned: bool) -> _Table:
        """A scan runs along the tiles, and a group reads along the digits."""
        axes = Axis("tile", tiles), Axis("digit", Index.of(DIGITS))
        outer, inner = axes[::-1] if is_scanned else axes
        [buffer] = self._split.allocate([DType.UINT32], self._flat.rows * tiles * DIGITS)
        place = (Index.of("row") * outer.size + outer.name) * inner.size + inner.name
        return _Table(buffer, axes, place)

    def _operands(self, new: Rewriter, source: _Items) -> dict[str, int]:
        if not source.buffers:
            return {"key": new.copy(self._node["key"])}
        place = Index.of("row") * source.length + "position"
        return dict(zip(("key", "position"), scratch.load(new, source.buffers, place), strict=True))

    def _add_count(self, schedule: Sorting, source: _Items, counts: _Table) -> None:
        new, axes = Rewriter(self._flat), (Axis("position", source.length), *counts.axes)
        key = self._operands(new, source)["key"]
        state = new.add(Algorithm("sort", ("key",), (key,), ("count",), axes))
        count = new.field(state, DType.UINT32)
        scratch.store(new, [counts.buffer], counts.place, [count], Scope.ELEMENT)
        kernel = new.finish(f"{self._flat.name}_count", self._flat.parallel, ())
        self.steps.append(SortStep(kernel, schedule))

    def _add_scan(self, counts: _Table, sums: _Table) -> None:
        new, dtype, (tile, digit) = Builder(), DType.UINT32, counts.axes
        sides = Scalar(dtype, "earlier0"), Scalar(dtype, "later0")
        adding = Combiner((*sides, Apply(dtype, "add", (0, 1))), (2,))
        own = scratch.load(new, [counts.buffer], counts.place)
        running = new.fields(Scan((dtype,), adding, own))
        scratch.store(new, [sums.buffer], sums.place, running, Scope.ELEMENT)
        kernel = new.finish(f"{self._flat.name}_scan", (*self._flat.parallel, digit), [tile])
        self.steps.append(SortStep(kernel, None))

    def _add_sort(
        self,
        step: str,
        schedule: Sorting,
        source: _Items,
        target: _Items,
        counts: _Table | None = None,
    ) -> None:
        flat, new = self._flat, Rewriter(self._flat)
        operands = self._operands(new, source)
        axes = [Axis("position", source.length), Axis("rank", target.length)]
        if counts:
            [operands["count"]] = scratch.load(new, [counts.buffer], counts.place)
            axes += counts.axes
        state = new.add(Algorithm("sort", (*operands,), (*operands.values(),), (step,), (*axes,)))
        key, position = new.field(state, self._key_dtype), new.field(state, DType.UINT32, 1)
        results = self._rotated(new, key) if step == "move" else key, position
        if target.buffers:
            place = Index.of("row") * target.length + "rank"
            scratch.store(new, target.buffers, place, results, Scope.ELEMENT)
        else:
            new.replace_state(flat.values.index(self._node), results)
            new.copy_effects(flat.effects)
        name = f"{flat.name}_{step}" if target.buffers else flat.name
        self.steps.append(SortStep(new.finish(name, flat.parallel, ()), schedule))

    def _rotated(self, new: Rewriter, key: int) -> int:
        """Brings the next digit to the end, so that passes share their shaders. The last pass
        completes the circle.
        """

        def apply(op: str, value: int, number: int) -> int:
            return new.apply(op, value, new.constant(self._key_dtype, number))

        digit = apply("bitwise_and", key, DIGITS - 1)
        high = apply("bitwise_left_shift", digit, self._bits - DIGIT_BITS)
        return new.apply("bitwise_or", high, apply("bitwise_right_shift", key, DIGIT_BITS))
