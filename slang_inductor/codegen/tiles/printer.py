"""The frame of an algorithm's shader: structs that reach its operands, and one call into Slang."""

import contextlib
from collections.abc import Iterator, Sequence

from slang_inductor.codegen.arguments import arguments_of
from slang_inductor.codegen.printing.expressions import element_type, literal
from slang_inductor.codegen.printing.writer import Writer
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.tiles.accessors import Accessors, TileGeometry
from slang_inductor.codegen.tiles.algorithm import TiledAlgorithm
from slang_inductor.codegen.tiles.schedule import QUAD, Tiles
from slang_inductor.ir import DType, Index
from slang_inductor.ir.index import product

_SLANGS_TYPES = {DType.FLOAT16: "half", DType.BFLOAT16: "BFloat16"}


def generic(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(map(str, arguments))}>"


class TilePrinter:
    has_unit = True

    def __init__(
        self, algorithm: TiledAlgorithm, tiles: Tiles, geometry: TileGeometry, module: str
    ) -> None:
        """`module` is the algorithm's own in `shaders/`."""
        self.algorithm, self.tiles, self.geometry = algorithm, tiles, geometry
        kernel = self.kernel = algorithm.kernel
        self.node = algorithm.node
        self.unit = algorithm.unit(tiles)
        self.threads = algorithm.threads(tiles)
        self.out = Writer.for_shader("tiles", module, *kernel.functions)
        self._outer = [axis for axis in kernel.parallel if axis.name in ("part", "batch")]
        self.accessors = Accessors(self.out, geometry, [axis.name for axis in self._outer])
        self.body, self.text = self.accessors.body, self.accessors.body.index
        self.results = algorithm.results
        self._arguments = arguments_of(kernel, overlaps=geometry.device.overlaps_launches)
        self._arguments.declare(self.out)

    def result(
        self, name: str, position: int, row: str, column: str | None, wide: bool = True
    ) -> str:
        """Prints the struct that stores one result, and returns an instance of it."""
        kernel, field = self.kernel, self.results.get(position)
        if field is None:
            return "Unwanted()"
        effects = [effect for effect in kernel.effects if field in kernel.closure(effect.inputs())]
        self.accessors.output(name, field, effects, row, column, wide)
        return self.accessors.instance(name)

    def print_unit(self) -> None:
        unit, line = self.unit, self.out.line
        dtype, quads = self.algorithm.operand_dtype(self.tiles), self.algorithm.quads(self.tiles)
        lean = literal(DType.BOOL, self.tiles.lean)
        name, arguments = "Plain", [element_type(dtype), self.tiles.height, lean, quads]
        if self.tiles.cooperative:
            shape = unit.m, unit.n, unit.k, literal(DType.BOOL, unit.converts)
            name = "Cooperative"
            arguments = [_SLANGS_TYPES[dtype], element_type(dtype), *shape, lean, quads]
            arguments += [self.geometry.device.joined_teams] if self.tiles.joined else []
        line(f"typealias Unit = {generic(name, *arguments)};")
        line()

    @contextlib.contextmanager
    def entry(self, tiles: Index) -> Iterator[None]:
        """Names the group's `tile`, which is one of so many, and its outer coordinates."""
        line, integer = self.out.line, self.body.index_type
        if self.has_unit:
            self.print_unit()
        self._groups = tiles * product(axis.size for axis in self._outer)
        line('[shader("compute")]')
        line(f"[numthreads({self.threads}, 1, 1)]")
        parameters = f"{self._arguments.parameter}, uint3 id : SV_GroupID"
        with self.out.block(f"void {self.kernel.name}({parameters})"):
            if self.geometry.device.overlaps_launches:
                line("letNextStart();")
                line("awaitEarlier();")
            line("let args = passed.get();")
            self.body.print_numbers()
            line("let group = groupIndex(id);")
            line(f"if (isSurplus(group, {self.text(self._groups)})) return;")
            line(f"let tile = int(group % uint({self.text(tiles)}));")
            for axis in reversed(self._outer):
                digit = f"group / uint({self.text(tiles)}) % uint({self.text(axis.size)})"
                line(f"let {axis.name} = {integer}({digit});")
                tiles *= axis.size
            yield

    def print_call(self, function: str, arguments: Sequence[str]) -> None:
        self.out.line(f"{function}(")
        self.out.line(f"    {', '.join(arguments)});")

    def finish(self) -> tuple[Shader, Index]:
        shader = Shader(
            self.kernel.name,
            self.out.text(),
            self.threads,
            self.algorithm.resident(self.tiles),
            arguments=self._arguments,
            shared_bytes=QUAD * self.algorithm.quads(self.tiles),
            has_tiles=self.has_unit,
            overlaps=self.geometry.device.overlaps_launches,
        )
        return shader, self._groups
