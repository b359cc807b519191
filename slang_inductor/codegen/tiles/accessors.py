"""Prints the structs through which the Slang algorithms reach a kernel's operands and results."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from slang_inductor.codegen.printing.body import BodyPrinter, Cursor, Wanted
from slang_inductor.codegen.printing.expressions import element_type
from slang_inductor.codegen.printing.grid import conjunction
from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.codegen.schedules.geometry import Geometry
from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS, Lanes
from slang_inductor.codegen.tiles.unpacking import quad_of
from slang_inductor.ir import Effect, Index, Load, Store, dtype_of

# Clearing the lanes past a line's end waits for the load, so a long line loads its end apart.
_LONG_LINE = 512


@dataclass(frozen=True)
class TileGeometry(Geometry):
    """A kernel over the coordinates of its tiles."""

    sides: dict[str, int]
    """For each coordinate, a tile's side. No tile reaches past a size that this divides."""

    def size(self, coordinate: str) -> Index:
        return next(axis.size for axis in self.kernel.axes if axis.name == coordinate)

    def is_multiple(self, coordinate: str, divisor: int) -> bool:
        return self.divides(divisor, self.size(coordinate))

    def lanes(self, coordinate: str, count: int) -> Lanes:
        return Lanes(self.kernel, self.facts, coordinate, count)

    def is_wide(self, access: Load | Store, lanes: Lanes) -> bool:
        atomic = isinstance(access, Store) and access.atomic
        return not atomic and lanes.is_wide(access, self.misaligned)

    def load(self, at: int) -> Load:
        load = self.kernel.values[at]
        assert isinstance(load, Load)
        return load


class Accessors:
    """Each struct holds the arguments, and the coordinates that are the same in a whole group."""

    def __init__(self, out: Writer, geometry: TileGeometry, outer: Sequence[str]) -> None:
        self.out, self.geometry, self._outer = out, geometry, outer
        self.body = BodyPrinter(out, geometry)

    def instance(self, name: str) -> str:
        return f"{name}({', '.join(['args', *self._outer])})"

    @contextlib.contextmanager
    def struct(self, name: str, interface: str) -> Iterator[None]:
        with self.out.block(f"struct {name} : {interface}"):
            self.out.line("Arguments args;")
            for coordinate in self._outer:
                self.out.line(f"{self.body.index_type} {coordinate};")
            yield
        self.out.line()

    @contextlib.contextmanager
    def method(self, head: str, coordinates: Sequence[str], more: str = "") -> Iterator[None]:
        """Its block runs only inside the matrix."""
        wide = self.geometry.needs_int64
        parameters = [f"int {name}32" if wide else f"int {name}" for name in coordinates]
        self.out.line()
        with self.out.block(f"{head}({(', '.join(parameters) + more).removeprefix(', ')})"):
            for name in coordinates if wide else ():
                self.out.line(f"let {name} = int64_t({name}32);")
            self.body.print_numbers()
            yield

    def cursor(self, lanes: Lanes, coordinates: Sequence[str]) -> Cursor:
        geometry = self.geometry
        ragged = (
            name for name in coordinates if not geometry.is_multiple(name, geometry.sides[name])
        )
        guard = conjunction(
            *(f"{name} < {self.body.index(geometry.size(name))}" for name in ragged)
        )
        return Cursor(lanes, self.body.free_names(), guard=guard, position=None)

    def matrix(
        self, name: str, at: int, line: str, position: str, count: int, copied: bool = False
    ) -> None:
        """An `IMatrix`. A wide load may run past a line's end, but never out of its 16 bytes."""
        geometry, body, load = self.geometry, self.body, self.geometry.load(at)
        lanes = geometry.lanes(position, count)
        wide = geometry.is_wide(load, lanes)
        left = f"{body.index(geometry.size(position))} - {position}"
        live = None if geometry.is_multiple(position, count) else left
        piece = count if wide else self._piece(load, lanes)
        cursor = self.cursor(geometry.lanes(position, 1) if piece > 1 else lanes, (line, position))
        cursor.live_lanes = live

        def fetch(names: dict[int, str]) -> None:
            where = body.index(load.index, names, cursor.lanes)
            where += "" if load.mask is None else f", {names[load.mask]}"
            if wide and live and geometry.facts[position].high >= _LONG_LINE:
                with self.out.block(f"if ({live} >= {count})"):
                    self.out.line(f"bits = args.{load.buffer}.loadWide<{count}>({where}).bits();")
                with self.out.block(f"else [unroll] for (int lane = 0; lane < {count}; lane++)"):
                    place = body.index(load.index + "lane", names)
                    present = conjunction(
                        f"lane < {live}", None if load.mask is None else names[load.mask]
                    )
                    self.out.line(f"args.{load.buffer}.loadInto(bits, lane, {place}, {present});")
            elif wide:
                kept = f"int({live})" if live else ""
                self.out.line(f"bits = args.{load.buffer}.loadWide<{count}>({where}).bits({kept});")
            elif piece > 1:
                method = f"loadInPieces<{count}, {piece}>"
                self.out.line(f"bits = args.{load.buffer}.{method}({where}, int({live or count}));")
            else:
                self.out.line(f"args.{load.buffer}.loadInto(bits, lane, {where});")

        with self.struct(name, "IMatrix"):
            with self.method("uint4 load", (line, position)):
                self.out.line("var bits = uint4(0);")
                body.print(cursor, Wanted([*load.inputs()], each_lane=[fetch]))
                self.out.line("return bits;")
            if copied and wide and not [*load.inputs()]:
                with self.method("override void copy", (line, position), ", uint4* place"):
                    kept = f"min(int({live}), {count})" if live else count
                    kept = f"{cursor.guard} ? {kept} : 0" if cursor.guard else kept
                    self.out.line(
                        f"args.{load.buffer}.copyWide(place, {body.index(load.index)}, {kept});"
                    )

    def _piece(self, load: Load, lanes: Lanes) -> int:
        """How many neighbours one load takes, where lines are not aligned for all lanes."""
        geometry, is_run = self.geometry, lanes.step(load.index) == 1 and not [*load.inputs()]
        fewer = (geometry.lanes(lanes.coordinate, n) for n in (4, 2) if is_run and n < lanes.count)
        return next((each.count for each in fewer if geometry.is_wide(load, each)), 1)

    def computed_matrix(self, name: str, at: int, line: str, position: str, count: int) -> None:
        """An `IMatrix` whose elements are a function of what it loads."""
        quad = quad_of(self.geometry, at, position, count)
        geometry = dataclasses.replace(self.geometry, kernel=quad)
        body = BodyPrinter(self.out, geometry)
        body.checks, body.index_dtype = self.body.checks, self.body.index_dtype
        body.index_type = self.body.index_type
        cursor = self.cursor(Lanes(quad, geometry.facts, "quad", 1), (line, position))
        guard, cursor.guard, cursor.names = cursor.guard, None, body.free_names()
        numbers = [effect.value for effect in quad.effects if isinstance(effect, Store)]
        element = element_type(dtype_of(self.geometry.kernel.values[at]))
        with self.struct(name, "IMatrix"), self.method("uint4 load", (line, position)):
            if guard:
                self.out.line(f"if (!({guard})) return uint4(0);")
            self.out.line(f"let quad = quot({position}, {self.body.index_type}({count}));")
            self.out.modules.add("integer")
            body.print(cursor, Wanted(numbers, quad.checks))
            self.out.line(f"float numbers[] = {{ {', '.join(cursor.names[n] for n in numbers)} }};")
            self.out.line(f"return pack<{element}, {count}>(numbers).bits();")

    def output(
        self,
        name: str,
        field: int,
        effects: Sequence[Effect],
        row: str,
        column: str | None,
        wide: bool = True,
    ) -> None:
        """An `IOutput`, whose sums are the value `field`. Without `column` it is a vector."""
        lanes = (
            self._output_lanes(effects, column) if column and wide else self.geometry.lanes(row, 1)
        )
        cursor = self.cursor(lanes, [row, column] if column else [row])
        cursor.guard = conjunction(cursor.guard, None if column else "column == 0")
        cursor.names[field] = f"sums[{'lane' if lanes.count > 1 else 0}]"
        with self.struct(name, "IOutput"):
            self.out.line(f"static const int LANES = {lanes.count};")
            with self.method("void store", (row, column or "column"), ", float sums[8]"):
                self.body.print(cursor, Wanted(effects=effects))

    def _output_lanes(self, effects: Sequence[Effect], column: str) -> Lanes:
        """As many as one store takes. Narrow stores have one, so that neighbours stay together."""
        geometry = self.geometry
        stores = [effect for effect in effects if isinstance(effect, Store)]
        most = WIDEST_ACCESS // min((store.dtype.itemsize for store in stores), default=4)
        for count in (8, 4, 2):
            lanes = geometry.lanes(column, count)
            fits = count <= most and geometry.is_multiple(column, count)
            if fits and all(geometry.is_wide(store, lanes) for store in stores):
                return lanes
        return geometry.lanes(column, 1)

    def number(
        self,
        head: str,
        at: int | None,
        coordinates: Sequence[str],
        outside: str,
        given: Sequence[str] = (),
        effects: Sequence[Effect] = (),
    ) -> None:
        """A method that returns one value. Its further arguments are the `given` ops."""
        kernel = self.geometry.kernel
        with self.method(head, coordinates, "".join(f", float {name}" for name in given)):
            if at is not None:
                cursor = self.cursor(self.geometry.lanes("batch", 1), coordinates)
                needed = kernel.closure([at, *(used for e in effects for used in e.inputs())])
                ops = {n: getattr(kernel.values[n], "op", "") for n in needed}
                cursor.names |= {n: op for n, op in ops.items() if op in given}
                checks = [each for each in kernel.checks if each.condition in ops]
                self.body.print(cursor, Wanted([at], [*checks, *effects], result=at))
                if not cursor.guard:
                    return
            self.out.line(f"return {outside};")
