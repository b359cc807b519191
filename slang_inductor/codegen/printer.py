"""Prints a whole shader: the turns that a group takes, and its passes over each row."""

import dataclasses
import re
from collections.abc import Sequence

from slang_inductor.codegen import folds, states, transposes
from slang_inductor.codegen.body import BodyPrinter, Place, Work
from slang_inductor.codegen.grid import GridPrinter, conjunction
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.tiling import Tiling
from slang_inductor.codegen.writer import Writer
from slang_inductor.ir import Effect, Index, Kernel, Load, Scope

# A module is imported if the text mentions it, since Slang's time grows with what it links.
_OPTIONAL_IMPORTS = {
    "chain": r"lookBack",
    "group": r"Across|IMergeable",
    "integer": r"\b(integer\.|quot\(|rem\()",
    "math": r"\b(math|quick)\.",
    "random": r"\brandom\.",
    "reductions": r"\.empty\(|\bSum<",
}


def with_imports(code: str, kernel: Kernel, *more: str) -> str:
    optional = [module for module, use in _OPTIONAL_IMPORTS.items() if re.search(use, code)]
    modules = sorted(["elements", "launch", "storage", *optional, *more, *kernel.functions])
    return "".join(f"import {module};\n" for module in modules) + f"\n{code}"


def print_shader(tiling: Tiling) -> Shader:
    kernel, schedule = tiling.kernel, tiling.schedule
    source = with_imports(_ShaderPrinter(tiling).print(), kernel)
    return Shader(kernel.name, source, schedule.threads, schedule.resident, schedule.cluster)


class _ShaderPrinter:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.kernel, self.schedule = tiling, tiling.kernel, tiling.schedule
        self.out = Writer()
        self.body = body = BodyPrinter(self.out, tiling)
        self.grid = grid = GridPrinter(self.out, body, tiling)
        self.scans, self.columns = folds.Scans(body, grid), folds.ColumnSums(body, grid)
        self.in_registers = tiling.single_trip and not tiling.device.serial
        row_lanes = tiling.lanes if grid.by_column else tiling.one_lane
        self.row = Place(row_lanes, body.free_names(), live_lanes=grid.live_columns)
        self.places = grid.places()

    def print(self) -> str:
        self.body.print_arguments(self.tiling.streams)
        for at, scan in self.kernel.scans.items():
            states.define_scan(self.out, at, scan)
        self.out.line('[shader("compute")]')
        self.out.line(f"[numthreads({self.schedule.threads}, 1, 1)]")
        with self.out.block(f"void {self.kernel.name}({self.grid.parameters})"):
            self.grid.print_thread()
            if self.schedule.resident:
                self.print_turns()
            else:
                self.grid.print_x(Index.of("xGroup"))
                self.print_passes()
        return self.out.text()

    def print_turns(self) -> None:
        grid, tiling, turn = self.grid, self.tiling, Index.of("turn")
        self.columns.declare()
        ahead = self.print_prefetch(Index.of("xGroup"), first=True)
        turns, groups = grid.text(tiling.turns), grid.text(tiling.x_groups)
        with self.out.block(f"for (var turn = xGroup; turn < {turns}; turn += {groups})"):
            for at, text in ahead.items():
                name = text.partition("[")[0]
                self.out.line(f"let {name.removesuffix('_next')} = {name};")
                place = self.places[0] if "r" in self.kernel.dependence[at] else self.row
                place.names[at] = text.replace("_next", "")
            self.print_prefetch(turn + tiling.x_groups, first=False)
            grid.print_x(turn)
            self.print_passes()
        self.columns.store()

    def print_prefetch(self, turn: Index, *, first: bool) -> dict[int, str]:
        """Starts a turn's loads during the turn before. Returns the text of each."""
        if not (self.schedule.prefetches and self.in_registers):
            return {}
        kernel, grid, names = self.kernel, self.grid, dict[int, str]()
        direct = [
            at
            for at, value in enumerate(kernel.values)
            if isinstance(value, Load) and "x" in kernel.dependence[at] and not list(value.inputs())
        ]
        places = {False: Place(self.tiling.one_lane, {}), True: grid.bulk(None)}
        loads = {
            along: [at for at in direct if ("r" in kernel.dependence[at]) == along]
            for along in places
        }
        for along, place in places.items():
            place.tag = "_next"
            names |= self.body.declare(place, loads[along], print=first)
        with self.out.block(""):
            last = grid.text(self.tiling.x_size - 1)
            self.out.line(f"let x = integer.minimum<{grid.integer}>({grid.x(turn)}, {last});")
            for along, place in places.items():
                self.body.print(place, Work(loads[along], declared=loads[along]))
        return names

    def print_passes(self) -> None:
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

        for stage in range(last + 1):
            self.out.line()
            self.print_row_values(stage, [root for each in roots[stage:] for root in each])
            for place in self.places:
                place.names = (place.names if self.in_registers else {}) | self.row.names
            later = [root for each in roots[stage + 1 :] for root in each] * self.in_registers
            if roots[stage]:
                self.print_pass(
                    stage, reductions[stage], by_element if stage == last else None, later
                )

        if by_row := [effect for effect in kernel.effects if effect.scope is Scope.ROW]:
            self.out.line()
            if kernel.overwrites_row_input and self.schedule.r_threads > 1:
                self.out.line("GroupMemoryBarrierWithGroupSync();")
            leader = "rThread == 0" if self.schedule.r_threads > 1 else None
            guarded = dataclasses.replace(self.row, guard=conjunction(self.grid.live, leader))
            self.body.print(guarded, Work(effects=by_row))

    def print_row_values(self, stage: int, roots: Sequence[int]) -> None:
        """Computes what the coming passes need that is the same all along the row."""
        kernel = self.kernel
        values = [
            at
            for at in kernel.closure(roots, known=self.row.names)
            if "r" not in kernel.dependence[at] and kernel.stages[at] <= stage
        ]
        self.body.print(self.row, Work(values, keep=values))

    def print_pass(
        self,
        stage: int,
        reductions: folds.Reductions,
        effects: Sequence[Effect] | None,
        later: Sequence[int],
    ) -> None:
        """Only the last has `effects`. `later` is what later passes can take from this one."""
        reductions.declare()
        self.scans.declare()

        def work_at(place: Place) -> Work:
            work = Work(reductions.operands, effects or ())
            reductions.add_to(work, place)
            if effects is not None:
                work.values = [*work.values, *self.columns.operands]
                self.columns.add_to(work)
            return work

        bulk, *ends = self.places
        # What a pass read last is likeliest to be in the cache for the next.
        backwards = stage % 2 == 1 and not (self.tiling.device.serial or self.kernel.scans)
        with self.out.block(None if self.in_registers else ""):
            # The ends' loads go first, so that they are in flight beside the others.
            for place in ends:
                self.print_fetch(place, work_at(place), later)
            with self.out.block(self.grid.trip_loop(backwards=backwards)):
                self.print_fetch(bulk, work_at(bulk), later)
                self.print_work(bulk, work_at(bulk), later)
            for place in ends:
                self.print_work(place, work_at(place), later)
        reductions.merge(self.row.names)

    def print_fetch(self, place: Place, work: Work, later: Sequence[int]) -> None:
        """Starts the loads of all steps before any is used. On a GPU that hides their latency."""
        if self.tiling.device.serial:
            return
        kernel = self.kernel
        unavailable = {at for at in (*kernel.reductions, *kernel.scans) if at not in place.names}
        one_row = self.tiling.x_size.constant == 1
        loads = []
        for at in kernel.closure([*work.roots(), *later], known=place.names):
            load = kernel.values[at]
            # What all rows share is in the cache, and would only tie up registers.
            if not isinstance(load, Load) or not (one_row or "x" in kernel.dependence[at]):
                continue
            if self.tiling.is_transposed(load):
                transposes.fetch(self.body, self.grid, place, at, load)
            elif unavailable.isdisjoint(kernel.closure([at], known=place.names)):
                loads.append(at)
        self.body.print(place, Work(loads, keep=loads))

    def print_work(self, place: Place, work: Work, later: Sequence[int]) -> None:
        kernel = self.kernel
        self.scans.print(place)
        computed = set(kernel.closure(work.roots(), known=place.names))
        afterwards = kernel.closure(later, known={*place.names, *computed, *kernel.reductions})
        keep = {*later, *(used for at in afterwards for used in kernel.values[at].inputs())}
        self.body.print(place, dataclasses.replace(work, keep=keep))
