"""Prints a whole shader: its arguments, each thread's place, and the passes over a row."""

import dataclasses
import functools
import re
from collections.abc import Sequence

from slang_inductor.codegen import states
from slang_inductor.codegen.body import BodyPrinter, Place, Work
from slang_inductor.codegen.expressions import element_type, value_type
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.tiling import Tiling
from slang_inductor.codegen.writer import Writer
from slang_inductor.ir import Effect, Index, Load, Reduce, Scope
from slang_inductor.ir.index import call

# A module is imported if the text mentions it, since Slang's time grows with what it links.
_OPTIONAL_IMPORTS = {
    "group": r"Across|IMergeable",
    "integer": r"\b(integer\.|quot\(|rem\()",
    "math": r"\b(math|quick)\.",
    "random": r"\brandom\.",
    "reductions": r"\.empty\(",
}


def print_shader(tiling: Tiling) -> Shader:
    kernel = tiling.kernel
    code = _ShaderPrinter(tiling).print()
    optional = [module for module, use in _OPTIONAL_IMPORTS.items() if re.search(use, code)]
    modules = sorted(["elements", "launch", "storage", *optional])
    imports = "".join(f"import {module};\n" for module in modules)
    return Shader(kernel.name, f"{imports}\n{code}", tiling.schedule.threads)


class _ShaderPrinter:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.kernel = tiling.kernel
        self.schedule = tiling.schedule
        self.out = Writer()
        self.body = BodyPrinter(self.out, tiling)
        self.by_column = self.schedule.lanes_along == "x"
        self.live = None if tiling.divides(self.schedule.x_per_group, tiling.x_size) else "live"
        self.in_registers = tiling.single_trip and not tiling.device.serial
        short_x = tiling.short_ends and self.by_column
        self.row = Place(
            tiling.lanes if self.by_column else tiling.one_lane,
            self.body.free_names(),
            live_lanes=f"{self.text(tiling.x_size)} - x" if short_x else None,
        )

    def text(self, index: Index) -> str:
        return self.body.index(index)

    def print(self) -> str:
        self.print_arguments()
        for at, scan in self.kernel.scans.items():
            states.define_scan(self.out, at, scan)
        self.out.line('[shader("compute")]')
        self.out.line(f"[numthreads({self.schedule.threads}, 1, 1)]")
        parameters = "uniform Passed<Arguments> passed, uint3 id : SV_GroupID"
        with self.out.block(f"void {self.kernel.name}({parameters})"):
            self.print_coordinates()
            self.print_passes()
        return self.out.text()

    def print_arguments(self) -> None:
        """Every field takes 8 bytes, in the order that `Dispatch` documents."""
        kernel = self.kernel
        with self.out.block("struct Arguments"):
            for name, dtype in kernel.buffers.items():
                kind = "Output" if name in kernel.writes else "Input"
                self.out.line(f"{kind}<{element_type(dtype)}> {name};")
            if kernel.checks:
                self.out.line("Status status;")
            for name in (*kernel.sizes, *(scalar.name for scalar in kernel.scalars)):
                self.out.line(f"int64_t {name};")
        self.out.line()

    def print_coordinates(self) -> None:
        tiling, schedule, line = self.tiling, self.schedule, self.out.line
        integer = self.body.index_type
        line("let args = passed.get();")
        for name in self.kernel.sizes:
            line(f"let {name} = {integer}(args.{name});")
        for scalar in self.kernel.scalars:
            element = element_type(scalar.dtype)
            line(
                f"{value_type(scalar.dtype)} {scalar.name} = {element}.decode(args.{scalar.name});"
            )
        line(f"let group = {integer}(groupIndex(id));")
        line(f"if (isSurplus(group, {self.text(tiling.groups)})) return;")

        # Neighbouring threads, and neighbouring groups, follow the lanes.
        x_first = self.by_column
        line("let thread = threadIndex();")
        threads = [("xThread", schedule.x_threads), ("rThread", schedule.r_threads)]
        self.print_digits("thread", [(n, Index.of(size)) for n, size in threads], x_first)
        groups = [("xGroup", tiling.x_groups)]
        groups += [(axis.name, axis.size) for axis in self.kernel.parallel[:-1]]
        groups += [("trip", tiling.trips)] * tiling.spread
        self.print_digits("group", groups, x_first or not tiling.spread)

        lanes = schedule.lanes if self.by_column else 1
        x = self.text(Index.of("xGroup") * schedule.x_per_group + Index.of("xThread") * lanes)
        if self.live:
            # Idle threads stay for the barriers, and read the first row.
            line(f"let live = {x} < {self.text(tiling.x_size)};")
            x = f"live ? {x} : 0"
        line(f"let x = {x};")
        if tiling.peel is not None:
            to_aligned = (
                Index.of(schedule.lanes) - (tiling.peel - "r") % schedule.lanes
            ) % schedule.lanes
            line(f"let head = {self.text(call('min', to_aligned, tiling.r_size))};")
            line(f"let tail = head + ({self.text(tiling.r_size)} - head & ~{schedule.lanes - 1});")

    def print_digits(self, number: str, digits: list[tuple[str, Index]], in_order: bool) -> None:
        """Splits a number into digits with these ranges, the lowest first if `in_order`."""
        digits = digits if in_order else digits[::-1]
        integer = self.body.index_type
        rest = number if number == "group" else f"{integer}({number})"
        for at, (name, size) in enumerate(digits):
            if size.constant == 1:
                self.out.line(f"const {integer} {name} = 0;")
            elif all(higher.constant == 1 for _, higher in digits[at + 1 :]):
                self.out.line(f"let {name} = {rest};")
            else:
                self.out.line(f"let {name} = rem({rest}, {self.text(size)});")
                rest = f"quot({rest}, {self.text(size)})"

    @property
    def loops(self) -> bool:
        return not self.tiling.spread and not self.tiling.single_trip

    def position(self, *, step: bool = True) -> str:
        schedule = self.schedule
        thread = Index.of("rThread")
        own_step = Index.of("step" if step and schedule.steps > 1 else 0)
        if self.by_column:
            position = thread * schedule.steps + own_step
        else:
            position = (own_step * schedule.r_threads + thread) * schedule.lanes
        if self.loops or self.tiling.spread:
            position += Index.of("trip") * schedule.r_per_trip
        return self.text(position if self.tiling.peel is None else position + "head")

    def places(self) -> list[Place]:
        """The bulk of a trip and, if rows are peeled, their ends."""
        tiling, schedule = self.tiling, self.schedule
        size = self.text(tiling.r_size)
        exact = tiling.divides(schedule.r_per_trip, tiling.r_size) and (
            self.loops or tiling.spread or tiling.r_size.constant == schedule.r_per_trip
        )
        inside = "r < tail" if tiling.peel is not None else None if exact else f"r < {size}"
        bulk = Place(tiling.lanes, {}, schedule.steps, self.position(), _all(self.live, inside))
        if tiling.short_ends:
            bulk.live_lanes = self.row.live_lanes or f"{size} - r"
        if tiling.peel is None:
            return [bulk]
        steps = -(-2 * (schedule.lanes - 1) // schedule.r_threads)
        nth = self.text(Index.of("step" if steps > 1 else 0) * schedule.r_threads + "rThread")
        position = f"{nth} < head ? {nth} : {nth} - head + tail"
        guard = _all(self.live, "trip == 0" if tiling.spread else None, f"r < {size}")
        return [bulk, Place(tiling.one_lane, {}, steps, position, guard, tag="_end")]

    def print_passes(self) -> None:
        kernel = self.kernel
        by_element = [effect for effect in kernel.effects if effect.scope is Scope.ELEMENT]
        effect_inputs = [used for effect in by_element for used in effect.inputs()]
        last = max(
            [0, max(kernel.stages, default=0) - 1, *(kernel.stages[i] for i in effect_inputs)]
        )
        reductions = [
            {at: state for at, state in kernel.reductions.items() if kernel.stages[at] == stage + 1}
            for stage in range(last + 1)
        ]
        roots = [
            [used for state in each.values() for used in state.operands] for each in reductions
        ]
        # Every store waits for the last pass, because an earlier one might replace an input.
        roots[last] += effect_inputs

        places = self.places()
        for stage in range(last + 1):
            self.out.line()
            self.print_row_values(stage, [root for each in roots[stage:] for root in each])
            for place in places:
                place.names = (place.names if self.in_registers else {}) | self.row.names
            later = [root for each in roots[stage + 1 :] for root in each] * self.in_registers
            self.print_pass(places, reductions[stage], by_element if stage == last else (), later)

        if by_row := [effect for effect in kernel.effects if effect.scope is Scope.ROW]:
            self.out.line()
            if kernel.overwrites_row_input and self.schedule.r_threads > 1:
                self.out.line("GroupMemoryBarrierWithGroupSync();")
            leader = "rThread == 0" if self.schedule.r_threads > 1 else None
            guarded = dataclasses.replace(self.row, guard=_all(self.live, leader))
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
        places: list[Place],
        reductions: dict[int, Reduce],
        effects: Sequence[Effect],
        later: Sequence[int],
    ) -> None:
        """`later` is what later passes need, if they can take it from this one."""
        if not (reductions or effects):
            return
        lanes = self.schedule.lanes
        # A plain loop vectorises only if each lane has a state of its own.
        by_lane = lanes > 1 and (self.by_column or self.tiling.device.serial)
        for at, state in reductions.items():
            kind, name = states.type_name(at, state), f"{state.kind}_{at}"
            if by_lane:
                self.out.line(f"{kind} {name}[{lanes}];")
                self.out.line(f"{_each(lanes)} {name}[lane] = {kind}.empty();")
            else:
                self.out.line(f"var {name} = {kind}.empty();")
        for at, scan in self.kernel.scans.items():
            shape = f"[{lanes}]" if self.by_column and lanes > 1 else ""
            self.out.line(f"{states.type_name(at, scan)} carry_{at}{shape} = {{}};")

        def accumulate(names: dict[int, str]) -> None:
            for at, state in reductions.items():
                operands = ", ".join(names[used] for used in state.operands)
                self.out.line(f"{state.kind}_{at}{'[lane]' * by_lane}.add({operands});")

        operands = [used for state in reductions.values() for used in state.operands]
        work = Work(operands, effects, each_lane=[accumulate] if reductions else [])
        loop = (
            f"for ({self.body.index_type} trip = 0; trip < {self.text(self.tiling.trips)}; trip++)"
        )
        bulk, *ends = places
        with self.out.block(None if self.in_registers else ""):
            # The ends' loads go first, so that they are in flight beside the others.
            for place in ends:
                self.print_fetch(place, work, later)
            with self.out.block(loop if self.loops else None):
                self.print_fetch(bulk, work, later)
                self.print_work(bulk, work, later)
            for place in ends:
                self.print_work(place, work, later)
        for at, state in reductions.items():
            self.print_merge(at, f"{state.kind}_{at}", by_lane)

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
                self.body.fetch_transposed(place, at, load, self.position(step=False))
            elif unavailable.isdisjoint(kernel.closure([at], known=place.names)):
                loads.append(at)
        self.body.print(place, Work(loads, keep=loads))

    def print_work(self, place: Place, work: Work, later: Sequence[int]) -> None:
        if self.kernel.scans:
            self.print_scans(place)
        computed = set(self.kernel.closure(work.roots(), known=place.names))
        afterwards = self.kernel.closure(
            later, known={*place.names, *computed, *self.kernel.reductions}
        )
        keep = {*later, *(used for at in afterwards for used in self.kernel.values[at].inputs())}
        self.body.print(place, dataclasses.replace(work, keep=keep))

    def print_merge(self, at: int, name: str, by_lane: bool) -> None:
        schedule = self.schedule
        if by_lane and not self.by_column:
            self.out.line(f"{_each(schedule.lanes, 1)} {name}[0] = {name}[0].merge({name}[lane]);")
        state = name + (("[lane]" if self.by_column else "[0]") if by_lane else "")
        if schedule.r_threads > 1:
            kind = states.type_name(at, self.kernel.reductions[at])
            stride = schedule.x_threads if self.by_column else 1
            team = f"{kind}, {schedule.threads}, {stride}, {schedule.r_threads}"
            loop = f"{_each(schedule.lanes)} " if by_lane else ""
            self.out.line(f"{loop}{state} = reduceAcross<{team}>({state}, thread);")
        self.body.name_state(self.row.names, at, state)

    def print_scans(self, place: Place) -> None:
        """Scans this trip's elements, and leaves the results at hand."""
        schedule, line = self.schedule, self.out.line
        for at, scan in self.kernel.scans.items():
            kind, items = states.type_name(at, scan), f"scan_{at}{place.at_step}"
            line(
                f"{kind} scan_{at}{f'[{place.steps}]' * (place.steps > 1)}[{schedule.lanes}] = {{}};"
            )
            item = items + (place.at_lane or "[0]")
            collect = functools.partial(self.print_scan_item, place, at, item)
            self.body.print(place, Work(scan.operands, each_lane=[collect]))
            if schedule.r_threads > 1:
                team = f"{kind}, {schedule.threads}, {schedule.r_threads}, {schedule.lanes}"
                with self.body.step_loop(place, guarded=False):
                    first = f"r == {self.text(Index.of('rThread') * schedule.lanes)}"
                    line(f"scanAcross<{team}>({items}, carry_{at}, {first}, thread);")
            self.body.name_state(place.names, at, item)

    def print_scan_item(self, place: Place, at: int, item: str, names: dict[int, str]) -> None:
        scan = self.kernel.scans[at]
        self.out.line(f"{item} = {states.scan_item(at, scan, [names[i] for i in scan.operands])};")
        if self.schedule.r_threads == 1:
            carry = f"carry_{at}{place.at_lane if self.by_column else ''}"
            r = "r + lane" if place.at_lane and not self.by_column else "r"
            self.out.line(f"if ({r} > 0) {item} = {carry}.merge({item});")
            self.out.line(f"{carry} = {item};")


def _all(*conditions: str | None) -> str | None:
    return " && ".join(filter(None, conditions)) or None


def _each(lanes: int, first: int = 0) -> str:
    return f"[unroll] for (int lane = {first}; lane < {lanes}; lane++)"
