"""Turns one flattened kernel into several, so that many groups can share a row.

The kernels that work on parts have the axes `part`, x and r. They pass their results through
scratch buffers to small kernels that merge along `part`.
"""

from slang_inductor.codegen.passes.scratch import Piece, Scratch, Split, load, store
from slang_inductor.codegen.schedules.schedule import Schedule
from slang_inductor.ir import (
    Axis,
    Builder,
    Chain,
    Index,
    IsNegative,
    Kernel,
    Rewriter,
    Scan,
    Scope,
    Var,
)
from slang_inductor.ir.index import call

_X, _R, _PART = Index.of("x"), Index.of("r"), Index.of("part")


class _Splitter:
    def __init__(self, kernel: Kernel, schedule: Schedule) -> None:
        assert schedule.part is not None
        self.kernel = kernel
        self.result = Split()
        self.part_size = schedule.part
        self.parts = Axis("part", kernel.row_size.ceil_div(self.part_size))
        self.length = Index.of(self.part_size)
        if (kernel.row_size % self.part_size).constant != 0:
            self.length = call("min", self.part_size, kernel.row_size - _PART * self.part_size)
        # Neighbouring threads write neighbouring partial results.
        by_row = schedule.lanes_along == "r"
        self.slot = _X * self.parts.size + _PART if by_row else _PART * kernel.rows + _X
        self.merged: dict[int, list[Scratch]] = {}

    def rewriter(self, *, of_parts: bool) -> Rewriter:
        """Starts a kernel that sees the reductions that are already merged."""
        position = _PART * self.part_size + _R

        def within_part(index: Index) -> Index:
            return index.substitute(lambda atom: position if atom == Var("r") else atom)

        new = Rewriter(self.kernel, within_part if of_parts else None)
        for at, buffers in self.merged.items():
            new.replace_state(at, load(new, buffers, _X))
        return new

    def add_kernel_of_parts(self, new: Builder, suffix: str) -> None:
        parallel, r = (self.parts, *self.kernel.parallel), Axis("r", Index.of(self.part_size))
        piece = new.finish(self.kernel.name + suffix, parallel, [r], self.length)
        self.result.pieces.append(Piece(piece))

    def add_merging_kernel(self, new: Builder) -> None:
        piece = new.finish(self.kernel.name + "_merge", self.kernel.parallel, [self.parts])
        self.result.pieces.append(Piece(piece, is_helper=True))

    def split_reductions(self) -> None:
        kernel = self.kernel
        by_element = [effect for effect in kernel.effects if effect.scope is Scope.ELEMENT]
        by_row = [effect for effect in kernel.effects if effect.scope is Scope.ROW]
        last = max(kernel.stages)
        needs_another_pass = any(kernel.stages[i] == last for e in by_element for i in e.inputs())
        for stage in range(1, last + 1):
            partial, merging = self.rewriter(of_parts=True), self.rewriter(of_parts=False)
            for at, state in kernel.reductions.items():
                if kernel.stages[at] != stage:
                    continue
                fields = self.result.reduce_in_parts(
                    state,
                    kernel.rows * self.parts.size,
                    (partial, partial.fields(partial.translate(state)), self.slot, Scope.ROW),
                    (merging, self.slot),
                )
                merging.replace_state(at, fields)
                if stage < last or needs_another_pass:
                    self.merged[at] = self.result.allocate(state.dtypes, kernel.rows)
                    store(merging, self.merged[at], _X, fields)
            if stage == last:
                partial.copy_effects(() if needs_another_pass else by_element)
                merging.copy_effects(by_row)
            self.add_kernel_of_parts(partial, "_part")
            self.add_merging_kernel(merging)
        if needs_another_pass:
            final = self.rewriter(of_parts=True)
            final.copy_effects(by_element)
            self.add_kernel_of_parts(final, "")

    def split_scans(self) -> None:
        """Totals each part, scans the totals, then scans each part from what precedes it."""
        totals, merging, final = (
            self.rewriter(of_parts=True),
            Builder(),
            self.rewriter(of_parts=True),
        )
        is_last = totals.add(IsNegative(self.length - 2 - _R))
        has_earlier = final.add(IsNegative(_PART * -1))
        earlier_slot = self.slot - self.slot.coefficient("part")
        for at, scan in self.kernel.scans.items():
            buffers = self.result.allocate(scan.dtypes, self.kernel.rows * self.parts.size)
            fields = totals.fields(totals.translate(scan))
            store(totals, buffers, self.slot, fields, Scope.ELEMENT, is_last)

            running = Scan(scan.dtypes, scan.combiner, load(merging, buffers, self.slot))
            store(merging, buffers, self.slot, merging.fields(running), Scope.ELEMENT)

            own = final.fields(final.translate(scan))
            earlier = load(final, buffers, earlier_slot, has_earlier)
            joined = final.inline(scan.combiner, (*earlier, *own))
            pairs = zip(joined, own, strict=True)
            final.replace_state(at, [final.apply("where", has_earlier, *pair) for pair in pairs])
        final.copy_effects(self.kernel.effects)
        self.add_kernel_of_parts(totals, "_part")
        self.add_merging_kernel(merging)
        self.add_kernel_of_parts(final, "")


def split(kernel: Kernel, schedule: Schedule) -> Split:
    splitter = _Splitter(kernel, schedule)
    if kernel.scans:
        splitter.split_scans()
    else:
        splitter.split_reductions()
    return splitter.result


def chain_scans(kernel: Kernel, schedule: Schedule) -> Split:
    """Gives each scan the links through which its groups talk, and a kernel that clears them."""
    new, result = Rewriter(kernel), Split()
    new.copy_effects(kernel.effects)
    iterations = kernel.row_size.ceil_div(schedule.r_per_iteration)
    for at, scan in kernel.scans.items():
        words = sum(max(dtype.itemsize // 4, 1) for dtype in scan.dtypes)
        [links] = result.allocate([Chain.dtype], kernel.rows * iterations * words)
        new.effects.append(Chain(links.name, _X * iterations, new.copy(at)))
        clear = Builder()
        store(clear, [links], Index.of("link"), [clear.constant(links.dtype, 0)], Scope.ELEMENT)
        clearing = clear.finish(f"{kernel.name}_clear", [Axis("link", links.size)], [])
        result.pieces.append(Piece(clearing, is_helper=True))
    result.pieces.append(Piece(new.finish(kernel.name, kernel.parallel, kernel.reduced)))
    return result
