"""Prints which elements each of a shader's threads takes."""

from slang_inductor.codegen.printing.body import BodyPrinter, Cursor
from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.codegen.schedules.geometry import RowGeometry
from slang_inductor.ir import Index
from slang_inductor.ir.index import call


def conjunction(*conditions: str | None) -> str | None:
    return " && ".join(filter(None, conditions)) or None


class GridPrinter:
    def __init__(self, out: Writer, body: BodyPrinter, geometry: RowGeometry) -> None:
        self.out, self.geometry, self._body = out, geometry, body
        self.kernel, self.schedule = geometry.kernel, geometry.schedule
        self.text, self.integer = body.index, body.index_type
        self.by_column = self.schedule.lanes_along == "x"
        self.live = None if geometry.divides(self.schedule.x_per_group, geometry.x_size) else "live"
        self.loops = not geometry.spread and not geometry.single_iteration

    def print_thread(self) -> None:
        """Names the arguments, and the place of the thread and of its group."""
        geometry, schedule, line = self.geometry, self.schedule, self.out.line
        if geometry.batch:
            line("let item = passed.find(groupIndex(id));")
        line(f"let args = passed.get({'item' if geometry.batch else ''});")
        self._body.print_numbers()
        within = " - passed.start(item)" if geometry.batch else ""
        line(f"var group = {self.integer}(groupIndex(id){within});")
        line(f"if (isSurplus(group, {self.text(geometry.groups)})) return;")
        if geometry.backwards and geometry.groups.constant != 1:
            line(f"group = {self.text(geometry.groups - 1)} - group;")

        # Neighbouring threads, and neighbouring groups, follow the lanes.
        line("let thread = threadIndex();")
        threads = [("xThread", schedule.x_threads), ("rThread", schedule.r_threads)]
        groups = [("xGroup", geometry.x_groups)]
        groups += [(axis.name, axis.size) for axis in self.kernel.parallel[:-1]]
        if geometry.spread:
            groups.append(("iteration", geometry.iterations))
            groups = groups if self.by_column else groups[::-1]
        clustered = schedule.cluster > 1
        if clustered:
            groups.insert(0, ("rank", Index.of(schedule.cluster)))
        self._print_digits("group", groups)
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
                self.out.modules.add("integer")
                self.out.line(f"let {name} = rem({rest}, {self.text(size)});")
                rest = f"quot({rest}, {self.text(size)})"

    def x(self, block: Index) -> str:
        """A thread's row within a block of rows."""
        lanes = self.schedule.lanes if self.by_column else 1
        return self.text(block * self.schedule.x_per_group + Index.of("xThread") * lanes)

    def print_x(self, block: Index) -> None:
        geometry, lanes, line, x = self.geometry, self.schedule.lanes, self.out.line, self.x(block)
        if self.live:
            # A thread past the last row must still reach the barriers. It reads row 0, and its
            # stores are guarded.
            line(f"let live = {x} < {self.text(geometry.x_size)};")
            x = f"live ? {x} : 0"
        line(f"let x = {x};")
        if geometry.peel is not None:
            to_aligned = (Index.of(lanes) - (geometry.peel - "r") % lanes) % lanes
            line(f"let head = {self.text(call('min', to_aligned, geometry.r_size))};")
            line(f"let tail = head + ({self.text(geometry.r_size)} - head & ~{lanes - 1});")

    def iteration_loop(self, *, backwards: bool = False, length: str | None = None) -> str | None:
        """`length` is the text of a ragged row's own."""
        iterations = self.geometry.iterations
        if not self.loops:
            return None
        if length:
            reached = f"iteration * {self.schedule.r_per_iteration} < {self.integer}({length})"
            return f"for ({self.integer} iteration = 0; {reached}; iteration++)"
        if backwards:
            last = self.text(iterations - 1)
            return f"for ({self.integer} iteration = {last}; iteration >= 0; iteration--)"
        return (
            f"for ({self.integer} iteration = 0; iteration < {self.text(iterations)}; iteration++)"
        )

    def position(self, *, step: bool = True) -> str:
        schedule = self.schedule
        thread = Index.of("rThread")
        own_step = Index.of("step" if step and schedule.steps > 1 else 0)
        if self.by_column:
            position = thread * schedule.steps + own_step
        else:
            position = (own_step * schedule.r_threads + thread) * schedule.lanes
        if self.loops or self.geometry.spread:
            position += Index.of("iteration") * schedule.r_per_iteration
        return self.text(position if self.geometry.peel is None else position + "head")

    @property
    def live_columns(self) -> str | None:
        short = self.geometry.short_ends and self.by_column
        return f"{self.text(self.geometry.x_size)} - x" if short else None

    def bulk(self, guard: str | None) -> Cursor:
        """An iteration, without the ends of a peeled row."""
        geometry, schedule = self.geometry, self.schedule
        size = self.text(geometry.r_size)
        exact = geometry.divides(schedule.r_per_iteration, geometry.r_size) and (
            self.loops or geometry.spread or geometry.r_size.constant == schedule.r_per_iteration
        )
        inside = "r < tail" if geometry.peel is not None else None if exact else f"r < {size}"
        cursor = Cursor(
            geometry.lanes, {}, schedule.steps, self.position(), conjunction(guard, inside)
        )
        if geometry.short_ends:
            cursor.live_lanes = self.live_columns or f"{size} - r"
        return cursor

    def cursors(self) -> list[Cursor]:
        """The bulk of an iteration and, if rows are peeled, their ends."""
        geometry, schedule = self.geometry, self.schedule
        if geometry.peel is None:
            return [self.bulk(self.live)]
        steps = -(-2 * (schedule.lanes - 1) // schedule.r_threads)
        nth = self.text(Index.of("step" if steps > 1 else 0) * schedule.r_threads + "rThread")
        position = f"{nth} < head ? {nth} : {nth} - head + tail"
        first = "iteration == 0" if geometry.spread else None
        guard = conjunction(self.live, first, f"r < {self.text(geometry.r_size)}")
        return [
            self.bulk(self.live),
            Cursor(geometry.one_lane, {}, steps, position, guard, tag="_end"),
        ]
