"""Prints a whole shader: the blocks of rows that a group takes, and its passes over each row."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from slang_inductor.codegen.arguments import arguments_of
from slang_inductor.codegen.printing import folds, states, transposes
from slang_inductor.codegen.printing.body import BodyPrinter, Cursor, Wanted
from slang_inductor.codegen.printing.grid import GridPrinter, conjunction
from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.codegen.schedules.geometry import RowGeometry
from slang_inductor.codegen.shader import Shader
from slang_inductor.ir import Effect, Index, Load, Scope


class _Prefetched(NamedTuple):
    loads: list[int]
    ahead: Cursor
    """Where they are started."""
    current: Cursor
    """Where they are used, one block of rows later."""


def print_shader(geometry: RowGeometry) -> Shader:
    """Each kind of state has shared memory of its own, so with many kinds each gets less."""
    while True:
        shader = _ShaderPrinter(geometry).print()
        if shader.shared_bytes <= geometry.device.shared_bytes or not geometry.exchange_bytes:
            return shader
        less = geometry.exchange_bytes // 2 if geometry.exchange_bytes > 1024 else 0
        geometry = dataclasses.replace(geometry, exchange_bytes=less)


class _ShaderPrinter:
    def __init__(self, geometry: RowGeometry) -> None:
        self.geometry, self.kernel, self.schedule = geometry, geometry.kernel, geometry.schedule
        self.out = Writer.for_shader(*self.kernel.functions)
        self.body = body = BodyPrinter(self.out, geometry)
        self.grid = grid = GridPrinter(self.out, body, geometry)
        self.scans, self.columns = folds.Scans(body, grid), folds.ColumnSums(body, grid)
        self.in_registers = geometry.single_iteration and (
            not geometry.device.serial or self.schedule.steps > 1
        )
        row_lanes = geometry.lanes if grid.by_column else geometry.one_lane
        self.row = Cursor(row_lanes, body.free_names(), live_lanes=grid.live_columns)
        self.cursors = grid.cursors()

    def print(self) -> Shader:
        kernel, schedule = self.kernel, self.schedule
        overlaps = self.geometry.device.overlaps_launches
        streamed = [*filter(self.geometry.streams, kernel.reads - kernel.writes)]
        arguments = arguments_of(kernel, streamed, self.geometry.batch, overlaps)
        arguments.declare(self.out)
        for at, scan in self.kernel.scans.items():
            states.define_scan(self.out, at, scan)
        self.out.line('[shader("compute")]')
        self.out.line(f"[numthreads({self.schedule.threads}, 1, 1)]")
        with self.out.block(f"void {kernel.name}({arguments.parameter}, uint3 id : SV_GroupID)"):
            self.grid.print_thread()
            if self.schedule.resident:
                self.print_wait()
                self.print_row_blocks()
            else:
                self.grid.print_x(Index.of("xGroup"))
                self.print_wait()
                self.print_passes()
        launch = schedule.threads, schedule.resident, schedule.cluster
        shared_bytes = sum(self.out.shared.values())
        return Shader(kernel.name, self.out.text(), *launch, arguments, shared_bytes, overlaps)

    def print_wait(self) -> None:
        """While the kernel before it ends, a product's first weights come into the cache."""
        if not self.geometry.device.overlaps_launches:
            return
        self.out.line("letNextStart();")
        if self.schedule.outputs and not self.schedule.resident:
            weights = [
                load
                for load, axes in zip(self.kernel.values, self.kernel.dependence, strict=True)
                if isinstance(load, Load) and {"x", "r"} <= axes and not [*load.inputs()]
            ]
            with self.out.block(""):
                if self.grid.loops:
                    self.out.line("let iteration = 0;")
                with self.body.step_loop(self.cursors[0]):
                    for load in weights:
                        self.out.line(f"args.{load.buffer}.prefetch({self.grid.text(load.index)});")
        self.out.line("awaitEarlier();")

    def print_row_blocks(self) -> None:
        """A resident group loops over blocks of rows, and loads each during the one before."""
        grid, geometry, block = self.grid, self.geometry, Index.of("block")
        self.columns.declare()
        prefetched = self.prefetched_loads()
        for loads, ahead, _ in prefetched:
            self.body.declare(ahead, loads)
        self.print_prefetch(prefetched, Index.of("xGroup"))
        blocks, groups = grid.text(geometry.row_blocks), grid.text(geometry.x_groups)
        with self.out.block(f"for (var block = xGroup; block < {blocks}; block += {groups})"):
            for loads, ahead, current in prefetched:
                for name in map(self.body.name, loads):
                    self.out.line(f"let {name} = {name}{ahead.tag};")
                untagged = dataclasses.replace(ahead, tag="")
                current.names |= self.body.declare(untagged, loads, print=False)
            self.print_prefetch(prefetched, block + geometry.x_groups)
            grid.print_x(block)
            self.print_passes()
        self.columns.store()

    def prefetched_loads(self) -> list[_Prefetched]:
        """Those that are the same along a row, and then those that change along it."""
        if not (self.schedule.prefetches and self.in_registers):
            return []
        kernel = self.kernel
        direct = [
            at
            for at, value in enumerate(kernel.values)
            if isinstance(value, Load) and "x" in kernel.dependence[at] and not list(value.inputs())
        ]
        along = [at for at in direct if "r" in kernel.dependence[at]]
        for_row = Cursor(self.geometry.one_lane, {}, tag="_next")
        for_elements = dataclasses.replace(self.grid.bulk(None), tag="_next")
        return [
            _Prefetched([at for at in direct if at not in along], for_row, self.row),
            _Prefetched(along, for_elements, self.cursors[0]),
        ]

    def print_prefetch(self, prefetched: Sequence[_Prefetched], block: Index) -> None:
        if not prefetched:
            return
        with self.out.block(""):
            x, last = self.grid.x(block), self.grid.text(self.geometry.x_size - 1)
            self.out.modules.add("integer")
            self.out.line(f"let x = integer.minimum<{self.grid.integer}>({x}, {last});")
            for loads, ahead, _ in prefetched:
                self.body.print(dataclasses.replace(ahead, names={}), Wanted(loads, declared=loads))

    def print_passes(self) -> None:
        """A reduction that needs another's result takes a further pass. Softmax has three: for the
        maximum, for the sum, and to store.
        """
        kernel = self.kernel
        by_element = [effect for effect in kernel.effects if effect.scope is Scope.ELEMENT]
        final = [*self.columns.operands, *(used for each in by_element for used in each.inputs())]
        last = max([0, max(kernel.stages, default=0) - 1, *(kernel.stages[at] for at in final)])
        passes = [
            {at: state for at, state in kernel.reductions.items() if kernel.stages[at] == stage + 1}
            for stage in range(last + 1)
        ]
        reductions = [folds.Reductions(self.body, self.grid, each) for each in passes]
        roots = [[*each.operands] for each in reductions]
        # Every store waits for the last pass, because an earlier one might replace an input.
        roots[last] += final

        by_row = [effect for effect in kernel.effects if effect.scope is Scope.ROW]
        if self.schedule.outputs:  # So short a kernel would end by waiting for these.
            late = kernel.closure((at for e in by_row for at in e.inputs()), kernel.reductions)
            self.print_row_values(0, [at for at in late if isinstance(kernel.values[at], Load)])

        for stage in range(last + 1):
            self.out.line()
            self.print_row_values(stage, [root for each in roots[stage:] for root in each])
            for cursor in self.cursors:
                cursor.names = (cursor.names if self.in_registers else {}) | self.row.names
            later = [root for each in roots[stage + 1 :] for root in each if self.in_registers]
            if roots[stage]:
                self.print_pass(
                    stage, reductions[stage], by_element if stage == last else None, later
                )

        if by_row:
            self.out.line()
            if kernel.overwrites_row_input and self.schedule.r_threads > 1:
                self.out.line("GroupMemoryBarrierWithGroupSync();")
            leader = "rThread == 0" if self.schedule.r_threads > 1 else None
            guarded = dataclasses.replace(self.row, guard=conjunction(self.grid.live, leader))
            self.body.print(guarded, Wanted(effects=by_row))

    def print_row_values(self, stage: int, roots: Sequence[int]) -> None:
        """Computes what the coming passes need that is the same all along the row."""
        kernel = self.kernel
        values = [
            at
            for at in kernel.closure(roots, known=self.row.names)
            if "r" not in kernel.dependence[at] and kernel.stages[at] <= stage
        ]
        self.body.print(self.row, Wanted(values, keep=values))

    def print_pass(
        self,
        stage: int,
        reductions: folds.Reductions,
        effects: Sequence[Effect] | None,
        later: Sequence[int],
    ) -> None:
        """One walk along the row, which feeds the reductions of one stage.

        Only the last pass has `effects`. `later` are the values that later passes need: where the
        row stays in registers, those that this pass computes are kept for them.
        """
        reductions.declare()
        self.scans.declare()

        def wanted_at(cursor: Cursor) -> Wanted:
            wanted = Wanted(reductions.operands, effects or ())
            reductions.add_to(wanted, cursor)
            if effects is not None:
                wanted.values = [*wanted.values, *self.columns.operands]
                self.columns.add_to(wanted)
            return wanted

        bulk, *ends = self.cursors
        # What a pass read last is likeliest to be in the cache for the next.
        backwards = stage % 2 == 1 and not (self.geometry.device.serial or self.kernel.scans)
        with self.out.block(None if self.in_registers else ""):
            # A peeled row's two ends are loaded first, to be in flight beside its middle.
            for cursor in ends:
                self.print_fetch(cursor, wanted_at(cursor), later)
            loop = self.grid.iteration_loop(backwards=backwards, length=self.ragged_length())
            with self.out.block(loop):
                self.print_fetch(bulk, wanted_at(bulk), later)
                self.print_work(bulk, wanted_at(bulk), later)
            for cursor in ends:
                self.print_work(cursor, wanted_at(cursor), later)
        reductions.merge(self.row.names)

    def ragged_length(self) -> str | None:
        """Where a thread's lanes may lie in different rows, it walks to the end of the longest."""
        ragged = self.kernel.ragged
        is_shared = ragged and ragged.length not in self.row.lanes.varying
        return self.row.names.get(ragged.length) if ragged and is_shared else None

    def print_fetch(self, cursor: Cursor, wanted: Wanted, later: Sequence[int]) -> None:
        """Starts the loads of all steps before any is used. On a GPU that hides their latency."""
        kernel = self.kernel
        if self.geometry.device.serial:
            for at in kernel.closure(wanted.roots(), known=cursor.names):
                if isinstance(load := kernel.values[at], Load) and self.geometry.is_turned(load):
                    self.body.print_turned(cursor, at)
            return
        unavailable = {at for at in (*kernel.reductions, *kernel.scans) if at not in cursor.names}
        # A thin product has too few iterations to hide even the cache's latency.
        takes_all = self.geometry.x_size.constant == 1 or self.schedule.outputs
        loads = []
        for at in kernel.closure([*wanted.roots(), *later], known=cursor.names):
            load = kernel.values[at]
            # What all rows share is in the cache, and would only tie up registers.
            if not isinstance(load, Load) or not (takes_all or "x" in kernel.dependence[at]):
                continue
            if self.geometry.is_transposed(load):
                transposes.fetch(self.body, self.grid, cursor, at, load)
            elif unavailable.isdisjoint(kernel.closure([at], known=cursor.names)):
                loads.append(at)
        self.body.print(cursor, Wanted(loads, keep=loads))

    def print_work(self, cursor: Cursor, wanted: Wanted, later: Sequence[int]) -> None:
        kernel = self.kernel
        self.scans.print(cursor)
        computed = set(kernel.closure(wanted.roots(), known=cursor.names))
        afterwards = kernel.closure(later, known={*cursor.names, *computed, *kernel.reductions})
        keep = {*later, *(used for at in afterwards for used in kernel.values[at].inputs())}
        self.body.print(cursor, dataclasses.replace(wanted, keep=keep))
