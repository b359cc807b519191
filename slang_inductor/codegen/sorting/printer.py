"""The shader of one step of a sort: structs that reach its items, and one call into Slang."""

from collections.abc import Sequence

from slang_inductor.codegen.arguments import arguments_of
from slang_inductor.codegen.counts import power_above
from slang_inductor.codegen.printing.body import Cursor, Wanted
from slang_inductor.codegen.printing.expressions import literal, value_type
from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.sorting.schedule import SortBounds, Sorting
from slang_inductor.codegen.tiles.accessors import Accessors, TileGeometry
from slang_inductor.codegen.tiles.printer import generic
from slang_inductor.description import Description
from slang_inductor.ir import DType, Facts, Field, Index, Kernel, dtype_of
from slang_inductor.ir.index import call


class SortPrinter:
    """The Slang keeps every coordinate within its bounds, so no access has a guard."""

    def __init__(
        self,
        kernel: Kernel,
        schedule: Sorting,
        bounds: SortBounds,
        sizes: Facts,
        device: Description,
    ) -> None:
        self._kernel, self._schedule = kernel, schedule
        assert kernel.algorithm is not None
        self._node, self._bounds, self._device = kernel.algorithm, bounds, device
        self._geometry = TileGeometry(kernel, sizes, device, frozenset(), {})
        self._out = Writer.for_shader("sorting")
        self._accessors = Accessors(self._out, self._geometry, ())
        self._body = self._accessors.body
        self._key = value_type(dtype_of(kernel.values[self._node["key"]]))

    def print(self) -> tuple[Shader, Index]:
        """Returns the shader, and its groups."""
        out, kernel, schedule = self._out, self._kernel, self._schedule
        arguments = arguments_of(kernel, overlaps=self._device.overlaps_launches)
        arguments.declare(out)
        structs = [self._print_rows()]
        if "count" in self._node.roles:
            structs.append(self._print_counts_in())
        is_count = "count" in self._node.options
        structs.append(self._print_counts_out() if is_count else self._print_ranked())
        function, groups, place = self._entry()
        out.line('[shader("compute")]')
        out.line(f"[numthreads({schedule.threads}, 1, 1)]")
        with out.block(f"void {kernel.name}({arguments.parameter}, uint3 id : SV_GroupID)"):
            if self._device.overlaps_launches:
                out.line("letNextStart();")
                out.line("awaitEarlier();")
            out.line("let args = passed.get();")
            self._body.print_numbers()
            out.line("let group = groupIndex(id);")
            out.line(f"if (isSurplus(group, {self._body.index(groups)})) return;")
            out.line(f"{function}({', '.join([*map(self._accessors.instance, structs), place])});")
        shader = Shader(
            kernel.name,
            out.text(),
            schedule.threads,
            arguments=arguments,
            shared_bytes=schedule.shared_bytes(self._bounds, self._device),
            overlaps=self._device.overlaps_launches,
        )
        return shader, groups

    def _entry(self) -> tuple[str, Index, str]:
        """The function to call, the groups, and the arguments that place one of them."""
        schedule, bounds, [step] = self._schedule, self._bounds, self._node.options
        shape = self._key, schedule.threads, schedule.items
        length = self._geometry.size("position")
        if step == "network":
            together = schedule.tile // max(power_above(bounds.length), min(schedule.items, 8))
            function = f"{generic('Network', *shape, together)}.run"
            groups = (self._kernel.rows * call("min", length, 1)).ceil_div(together)
            return function, groups, "int(group)"
        if step == "select":
            function = f"{generic('Select', *shape, bounds.ranks, schedule.capacity(bounds))}.run"
        else:
            function = f"{generic('Radix', *shape, literal(DType.BOOL, schedule.scanned))}.{step}"
        tiles = length.ceil_div(schedule.tile)
        groups, count = self._kernel.rows * tiles, f"uint({self._body.index(tiles)})"
        # Counting runs backwards, to start on what is still in the cache, and end on what is next.
        own = f"(uint({self._body.index(groups - 1)}) - group)" if step == "count" else "group"
        return function, groups, f"int({own} / {count}), int({own} % {count})"

    def _cursor(self, results: Sequence[str] = ()) -> Cursor:
        """`results` is the text of each of the step's."""
        names = self._body.free_names()
        for at, value in enumerate(self._kernel.values if results else ()):
            if isinstance(value, Field):
                names[at] = results[value.position]
        return Cursor(self._geometry.lanes("row", 1), names)

    def _print_size(self, name: str, coordinate: str) -> None:
        with self._accessors.method(f"int {name}", ()):
            self._out.line(f"return int({self._body.index(self._geometry.size(coordinate))});")

    def _print_rows(self) -> str:
        key, position = self._node["key"], self._node.get("position")

        def give(names: dict[int, str]) -> None:
            place = "uint(position)" if position is None else names[position]
            self._out.line(f"return {{ {names[key]}, {place} }};")

        with self._accessors.struct("Rows", generic("IRows", self._key)):
            self._print_size("rows", "row")
            self._print_size("length", "position")
            with self._accessors.method(f"Item<{self._key}> load", ("row", "position")):
                wanted = [key] if position is None else [key, position]
                self._body.print(self._cursor(), Wanted(wanted, each_lane=[give]))
        return "Rows"

    def _print_ranked(self) -> str:
        with self._accessors.struct("Ranked", generic("IRanked", self._key)):
            self._print_size("ranks", "rank")
            with self._accessors.method("void store", ("row", "rank"), f", Item<{self._key}> item"):
                cursor = self._cursor(["item.key", "item.position"])
                self._body.print(cursor, Wanted(effects=self._kernel.effects))
        return "Ranked"

    def _print_counts_in(self) -> str:
        count = self._node["count"]

        def give(names: dict[int, str]) -> None:
            self._out.line(f"return {names[count]};")

        with (
            self._accessors.struct("Counts", "ICountsIn"),
            self._accessors.method("uint load", ("row", "tile", "digit")),
        ):
            self._body.print(self._cursor(), Wanted([count], each_lane=[give]))
        return "Counts"

    def _print_counts_out(self) -> str:
        with (
            self._accessors.struct("Counts", "ICountsOut"),
            self._accessors.method("void store", ("row", "tile", "digit"), ", uint count"),
        ):
            self._body.print(self._cursor(["count"]), Wanted(effects=self._kernel.effects))
        return "Counts"
