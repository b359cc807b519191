"""Prints the structs through which the Slang algorithms reach a kernel's operands and results."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from slang_inductor.codegen.body import BodyPrinter, Place, Work
from slang_inductor.codegen.capabilities import Capabilities
from slang_inductor.codegen.grid import conjunction
from slang_inductor.codegen.lanes import WIDEST_ACCESS, Lanes
from slang_inductor.codegen.tiling import exceeds_int32
from slang_inductor.codegen.writer import Writer
from slang_inductor.ir import Effect, Facts, Index, Kernel, Load, Store, range_of


@dataclass(frozen=True)
class Tiled:
    """A kernel over the coordinates of its tiles."""

    kernel: Kernel
    sizes: Facts
    device: Capabilities
    misaligned: frozenset[str]
    sides: dict[str, int]
    """For each coordinate, a tile's side. No tile reaches past a size that this divides."""

    @cached_property
    def facts(self) -> Facts:
        return self.kernel.with_axes(self.sizes)

    @cached_property
    def needs_int64(self) -> bool:
        return exceeds_int32(self.kernel.indices(), self.facts)

    def size(self, coordinate: str) -> Index:
        return next(axis.size for axis in self.kernel.axes if axis.name == coordinate)

    def divides(self, divisor: int, coordinate: str) -> bool:
        return range_of(self.size(coordinate), self.facts).divisor % divisor == 0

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

    def __init__(self, out: Writer, tiled: Tiled, outer: Sequence[str]) -> None:
        self.out, self.tiled, self._outer = out, tiled, outer
        self.body = BodyPrinter(out, tiled)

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
        wide = self.tiled.needs_int64
        parameters = [f"int {name}{'32' * wide}" for name in coordinates]
        self.out.line()
        with self.out.block(f"{head}({', '.join(parameters)}{more})"):
            for name in coordinates if wide else ():
                self.out.line(f"let {name} = int64_t({name}32);")
            self.body.print_numbers()
            yield

    def _place(self, lanes: Lanes, coordinates: Sequence[str]) -> Place:
        tiled = self.tiled
        ragged = (name for name in coordinates if not tiled.divides(tiled.sides[name], name))
        guard = conjunction(*(f"{name} < {self.body.index(tiled.size(name))}" for name in ragged))
        return Place(lanes, self.body.free_names(), guard=guard, position=None)

    def matrix(self, name: str, at: int, line: str, position: str, count: int) -> None:
        """An `IMatrix`. A wide load may run past a line's end, but never out of its 16 bytes."""
        tiled, body, load = self.tiled, self.body, self.tiled.load(at)
        lanes = tiled.lanes(position, count)
        wide = tiled.is_wide(load, lanes)
        left = f"{body.index(tiled.size(position))} - {position}"
        live = None if tiled.divides(count, position) else left
        place = self._place(tiled.lanes(position, 1) if wide else lanes, (line, position))
        place.live_lanes = live

        def fetch(names: dict[int, str]) -> None:
            where = body.index(load.index, names, place.lanes)
            where += "" if load.mask is None else f", {names[load.mask]}"
            if wide:
                kept = f"int({live})" if live else ""
                self.out.line(f"bits = args.{load.buffer}.loadWide<{count}>({where}).bits({kept});")
            else:
                self.out.line(f"args.{load.buffer}.loadInto(bits, lane, {where});")

        with self.struct(name, "IMatrix"), self.method("uint4 load", (line, position)):
            self.out.line("var bits = uint4(0);")
            body.print(place, Work([*load.inputs()], each_lane=[fetch]))
            self.out.line("return bits;")

    def output(
        self, name: str, field: int, effects: Sequence[Effect], row: str, column: str | None
    ) -> None:
        """An `IOutput`, whose sums are the value `field`. Without `column` it is a vector."""
        lanes = self._output_lanes(effects, column) if column else self.tiled.lanes(row, 1)
        place = self._place(lanes, [row, column] if column else [row])
        place.guard = conjunction(place.guard, None if column else "column == 0")
        place.names[field] = f"sums[{'lane' if lanes.count > 1 else 0}]"
        with self.struct(name, "IOutput"):
            self.out.line(f"static const int LANES = {lanes.count};")
            with self.method("void store", (row, column or "column"), ", float sums[8]"):
                self.body.print(place, Work(effects=effects))

    def _output_lanes(self, effects: Sequence[Effect], column: str) -> Lanes:
        """As many as one store takes. Narrow stores have one, so that neighbours stay together."""
        tiled = self.tiled
        stores = [effect for effect in effects if isinstance(effect, Store)]
        most = WIDEST_ACCESS // min((store.dtype.itemsize for store in stores), default=4)
        for count in (8, 4, 2):
            lanes = tiled.lanes(column, count)
            fits = count <= most and tiled.divides(count, column)
            if fits and all(tiled.is_wide(store, lanes) for store in stores):
                return lanes
        return tiled.lanes(column, 1)

    def number(self, head: str, at: int | None, coordinates: Sequence[str], outside: str) -> None:
        """A method that returns one value."""
        with self.method(head, coordinates):
            if at is not None:
                place = self._place(self.tiled.lanes("batch", 1), coordinates)

                def give(names: dict[int, str]) -> None:
                    self.out.line(f"return {names[at]};")

                self.body.print(place, Work([at], each_lane=[give]))
                if not place.guard:
                    return
            self.out.line(f"return {outside};")
