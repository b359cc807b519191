"""Prints which elements each of a shader's threads takes."""

from slang_inductor.codegen.body import BodyPrinter, Place
from slang_inductor.codegen.tiling import Tiling
from slang_inductor.codegen.writer import Writer
from slang_inductor.ir import Index
from slang_inductor.ir.index import call


def conjunction(*conditions: str | None) -> str | None:
    return " && ".join(filter(None, conditions)) or None


class GridPrinter:
    def __init__(self, out: Writer, body: BodyPrinter, tiling: Tiling) -> None:
        self.out, self.tiling, self._body = out, tiling, body
        self.kernel, self.schedule = tiling.kernel, tiling.schedule
        self.text, self.integer = body.index, body.index_type
        self.by_column = self.schedule.lanes_along == "x"
        self.live = None if tiling.divides(self.schedule.x_per_group, tiling.x_size) else "live"
        self.loops = not tiling.spread and not tiling.single_trip

    @property
    def parameters(self) -> str:
        batch = self.tiling.batch
        passed = f"Batch<Arguments, {batch}>" if batch else "Passed<Arguments>"
        return f"uniform {passed} passed, uint3 id : SV_GroupID"

    def print_thread(self) -> None:
        """Names the arguments, and the place of the thread and of its group."""
        tiling, schedule, line = self.tiling, self.schedule, self.out.line
        if tiling.batch:
            line("let item = passed.find(groupIndex(id));")
        line(f"let args = passed.get({'item' * bool(tiling.batch)});")
        self._body.print_numbers()
        within = " - passed.start(item)" * bool(tiling.batch)
        line(f"var group = {self.integer}(groupIndex(id){within});")
        line(f"if (isSurplus(group, {self.text(tiling.groups)})) return;")
        if tiling.backwards and tiling.groups.constant != 1:
            line(f"group = {self.text(tiling.groups - 1)} - group;")

        # Neighbouring threads, and neighbouring groups, follow the lanes.
        line("let thread = threadIndex();")
        threads = [("xThread", schedule.x_threads), ("rThread", schedule.r_threads)]
        groups = [("xGroup", tiling.x_groups)]
        groups += [(axis.name, axis.size) for axis in self.kernel.parallel[:-1]]
        groups += [("trip", tiling.trips)] * tiling.spread
        groups = groups if self.by_column or not tiling.spread else groups[::-1]
        clustered = schedule.cluster > 1
        self._print_digits("group", [("rank", Index.of(schedule.cluster))] * clustered + groups)
        member = f"thread + rank * {schedule.threads}" if clustered else "thread"
        digits = [(name, Index.of(size)) for name, size in threads]
        self._print_digits(f"{self.integer}({member})", digits[:: 1 if self.by_column else -1])

    def _print_digits(self, rest: str, digits: list[tuple[str, Index]]) -> None:
        """Splits a number into digits with these ranges, the lowest first."""
        for at, (name, size) in enumerate(digits):
            if size.constant == 1:
                self.out.line(f"const {self.integer} {name} = 0;")
            elif all(higher.constant == 1 for _, higher in digits[at + 1 :]):
                self.out.line(f"let {name} = {rest};")
            else:
                self.out.line(f"let {name} = rem({rest}, {self.text(size)});")
                rest = f"quot({rest}, {self.text(size)})"

    def x(self, turn: Index) -> str:
        """Where a thread is in a group's turn."""
        lanes = self.schedule.lanes if self.by_column else 1
        return self.text(turn * self.schedule.x_per_group + Index.of("xThread") * lanes)

    def print_x(self, turn: Index) -> None:
        tiling, lanes, line, x = self.tiling, self.schedule.lanes, self.out.line, self.x(turn)
        if self.live:
            # Idle threads stay for the barriers, and read the first row.
            line(f"let live = {x} < {self.text(tiling.x_size)};")
            x = f"live ? {x} : 0"
        line(f"let x = {x};")
        if tiling.peel is not None:
            to_aligned = (Index.of(lanes) - (tiling.peel - "r") % lanes) % lanes
            line(f"let head = {self.text(call('min', to_aligned, tiling.r_size))};")
            line(f"let tail = head + ({self.text(tiling.r_size)} - head & ~{lanes - 1});")

    def trip_loop(self, *, backwards: bool = False) -> str | None:
        trips = self.tiling.trips
        if not self.loops:
            return None
        if backwards:
            return f"for ({self.integer} trip = {self.text(trips - 1)}; trip >= 0; trip--)"
        return f"for ({self.integer} trip = 0; trip < {self.text(trips)}; trip++)"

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

    @property
    def live_columns(self) -> str | None:
        short = self.tiling.short_ends and self.by_column
        return f"{self.text(self.tiling.x_size)} - x" if short else None

    def bulk(self, guard: str | None) -> Place:
        """A trip, without the ends of a peeled row."""
        tiling, schedule = self.tiling, self.schedule
        size = self.text(tiling.r_size)
        exact = tiling.divides(schedule.r_per_trip, tiling.r_size) and (
            self.loops or tiling.spread or tiling.r_size.constant == schedule.r_per_trip
        )
        inside = "r < tail" if tiling.peel is not None else None if exact else f"r < {size}"
        place = Place(tiling.lanes, {}, schedule.steps, self.position(), conjunction(guard, inside))
        if tiling.short_ends:
            place.live_lanes = self.live_columns or f"{size} - r"
        return place

    def places(self) -> list[Place]:
        """The bulk of a trip and, if rows are peeled, their ends."""
        tiling, schedule = self.tiling, self.schedule
        if tiling.peel is None:
            return [self.bulk(self.live)]
        steps = -(-2 * (schedule.lanes - 1) // schedule.r_threads)
        nth = self.text(Index.of("step" if steps > 1 else 0) * schedule.r_threads + "rThread")
        position = f"{nth} < head ? {nth} : {nth} - head + tail"
        first = "trip == 0" if tiling.spread else None
        guard = conjunction(self.live, first, f"r < {self.text(tiling.r_size)}")
        return [
            self.bulk(self.live),
            Place(tiling.one_lane, {}, steps, position, guard, tag="_end"),
        ]
