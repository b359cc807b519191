"""Cuts a sort into steps, each of which is one dispatch, and passes items on through scratch.

A sort is an `ir.Algorithm` whose axes are `position` in a row and `rank` in the result. Its operand
is an unsigned key, of which an option such as "16 bits" says how much is used. Its results are the
key and the position at each rank. A step is a sort too, with its name for an option:

| step    | further operands  | results                                                    |
|---------|-------------------|------------------------------------------------------------|
| network |                   | the same                                                   |
| select  | position          | the first few of each part, one part after another         |
| count   |                   | how many keys of each part end in each digit, by `slot`    |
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
from slang_inductor.ir import Algorithm, Axis, DType, Index, Kernel, Load, Rewriter, Scope, dtype_of


class SortStep(NamedTuple):
    kernel: Kernel
    schedule: Sorting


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
        if schedule.parts:
            self._plan_radix(schedule, given, wanted)
        elif schedule.selects:
            self._plan_selection(schedule, bounds, given, wanted)
        else:
            self._add("network", schedule, given, wanted)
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
            self._add("select", schedule, source, kept)
            source, longest = kept, ceil_div(longest, schedule.tile) * bounds.ranks
        self._add("select", for_length(schedule, longest), source, wanted)

    def _plan_radix(self, schedule: Sorting, source: _Items, wanted: _Items) -> None:
        passes, slots = self._bits // DIGIT_BITS, Index.of((schedule.parts or 1) * DIGITS)
        counts = _Items(self._split.allocate([DType.UINT32], self._flat.rows * slots), slots)
        sides = [self._allocate(source.length) for _ in range(min(passes - 1, 2))]
        for target in (*(sides[at % 2] for at in range(passes - 1)), wanted):
            self._add("count", schedule, source, counts)
            self._add("move", schedule, source, target, counts)
            source = target

    def _add(
        self,
        step: str,
        schedule: Sorting,
        source: _Items,
        target: _Items,
        counts: _Items | None = None,
    ) -> None:
        flat, row = self._flat, Index.of("row")
        new = Rewriter(flat)
        loaded = scratch.load(new, source.buffers, row * source.length + "position")
        roles = ["key"] if step == "count" else ["key", "position"]
        operands = dict(zip(roles, loaded or [new.copy(self._node["key"])], strict=False))
        along = Axis("slot" if step == "count" else "rank", target.length)
        axes = [Axis("position", source.length), along]
        if counts:
            [table], place = counts.buffers, row * counts.length + "slot"
            operands["count"] = new.add(Load(table.dtype, table.name, place))
            axes.append(Axis("slot", counts.length))
        state = new.add(Algorithm("sort", (*operands,), (*operands.values(),), (step,), (*axes,)))
        dtypes = [DType.UINT32] if step == "count" else [self._key_dtype, DType.UINT32]
        results = [new.field(state, dtype, at) for at, dtype in enumerate(dtypes)]
        if step == "move":
            results[0] = self._rotated(new, results[0])
        if target.buffers:
            place = row * target.length + along.name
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
