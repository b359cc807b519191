"""Prints the shader of a matrix product or of attention: its accessors, and one call."""

import contextlib
import itertools
from collections.abc import Iterator

from slang_inductor.codegen.capabilities import Capabilities
from slang_inductor.codegen.expressions import element_type, literal
from slang_inductor.codegen.printer import with_imports
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.tiles.accessors import Accessors, Tiled
from slang_inductor.codegen.tiles.schedule import Tiles, head_sizes, operand_dtype
from slang_inductor.codegen.writer import Writer
from slang_inductor.ir import Attention, DType, Facts, Field, Index, Invoke, Kernel
from slang_inductor.ir.index import call, product

_SLANGS_TYPES = {DType.FLOAT16: "half", DType.BFLOAT16: "BFloat16"}


def print_tiled(
    kernel: Kernel, tiles: Tiles, sizes: Facts, device: Capabilities, misaligned: frozenset[str]
) -> tuple[Shader, Index]:
    """Returns the shader, and how many groups run it."""
    kind = _AttentionPrinter if kernel.attention else _ProductPrinter
    printer = kind(kernel, tiles, sizes, device, misaligned)
    printer.print()
    source = with_imports(printer.out.text(), kernel, "tiles", printer.module)
    return Shader(kernel.name, source, printer.threads), printer.groups


class _Printer:
    module: str
    groups: Index

    def __init__(
        self,
        kernel: Kernel,
        tiles: Tiles,
        sizes: Facts,
        device: Capabilities,
        misaligned: frozenset[str],
    ) -> None:
        self.kernel, self.tiles, self.out = kernel, tiles, Writer()
        self.unit = unit = tiles.unit(kernel, device)
        self.threads = tiles.down * tiles.across * unit.team
        self.tiled = Tiled(kernel, sizes, device, misaligned, self.sides())
        self.outer = [axis for axis in kernel.parallel if axis.name in ("part", "batch")]
        self.accessors = Accessors(self.out, self.tiled, [axis.name for axis in self.outer])
        self.body, self.text = self.accessors.body, self.accessors.body.index
        self.fields = {
            value.position: at
            for at, value in enumerate(kernel.values)
            if isinstance(value, Field) and not isinstance(kernel.values[value.state], Invoke)
        }
        self.body.print_arguments()

    def sides(self) -> dict[str, int]:
        raise NotImplementedError

    @contextlib.contextmanager
    def entry(self, tiles: Index) -> Iterator[None]:
        """Names the group's `tile`, which is one of so many, and its outer coordinates."""
        kernel, unit, line, integer = self.kernel, self.unit, self.out.line, self.body.index_type
        dtype, quads = operand_dtype(kernel), self.tiles.quads(kernel, unit)
        element = element_type(dtype)
        name, arguments = "Plain", [element, quads]
        if self.tiles.cooperative:
            shape = unit.m, unit.n, unit.k, literal(DType.BOOL, unit.converts)
            name, arguments = "Cooperative", [_SLANGS_TYPES[dtype], element, *shape, quads]
        line(f"typealias Unit = {_generic(name, *arguments)};")
        line()
        self.groups = tiles * product(axis.size for axis in self.outer)
        line('[shader("compute")]')
        line(f"[numthreads({self.threads}, 1, 1)]")
        parameters = "uniform Passed<Arguments> passed, uint3 id : SV_GroupID"
        with self.out.block(f"void {kernel.name}({parameters})"):
            line("let args = passed.get();")
            self.body.print_numbers()
            line("let group = groupIndex(id);")
            line(f"if (isSurplus(group, {self.text(self.groups)})) return;")
            line(f"let tile = int(group % uint({self.text(tiles)}));")
            for axis in reversed(self.outer):
                digit = f"group / uint({self.text(tiles)}) % uint({self.text(axis.size)})"
                line(f"let {axis.name} = {integer}({digit});")
                tiles *= axis.size
            yield

    def print_call(self, function: str, structs: list[str], *more: str) -> None:
        made = (name if "(" in name else self.accessors.instance(name) for name in structs)
        self.out.line(f"{function}(")
        self.out.line(f"    {', '.join([*made, *more])});")


def _generic(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(map(str, arguments))}>"


class _ProductPrinter(_Printer):
    module = "matmul"

    def sides(self) -> dict[str, int]:
        return {"row": self.tiles.rows, "column": self.tiles.columns, "depth": self.tiles.depth}

    def print(self) -> None:
        kernel, tiles, size = self.kernel, self.tiles, self.tiled.size
        left, right = kernel.factors
        if "column" in kernel.dependence[left] or "row" in kernel.dependence[right]:
            left, right = right, left
        deep = [self._operand("Left", left, "row"), self._operand("Right", right, "column")]
        self.accessors.output("Result", self.fields[0], kernel.effects, "row", "column")
        [term] = (total.operands[0] for total in kernel.reductions.values())
        # Without gaps, a term is the two factors' product and nothing more.
        has_gaps = {*kernel.values[term].inputs()} != {left, right}
        if has_gaps:
            with self.accessors.struct("Terms", "ITerms"):
                self.accessors.number("float term", term, [*self.sides()], "0")

        counts = size("row").ceil_div(tiles.rows), size("column").ceil_div(tiles.columns)
        start = Index.of("part") * tiles.part if tiles.part else Index()
        stop = call("min", start + tiles.part, size("depth")) if tiles.part else size("depth")
        shape = tiles.rows, tiles.columns, tiles.depth, tiles.down, tiles.across
        with self.entry(product(counts)):
            place = f"tileOf(tile, {', '.join(f'uint({self.text(n)})' for n in counts)})"
            limits = [f"int({self.text(each)})" for each in (start, stop)]
            result = self.accessors.instance("Result")
            if has_gaps:
                arguments = ", ".join([result, self.accessors.instance("Terms"), *limits])
                result = f"Recounting<Result, Terms>({arguments})"
            function = _generic("Product", "Unit", *shape, *map(int, deep))
            self.print_call(f"{function}.run", ["Left", "Right", result], place, *limits)

    def _operand(self, name: str, at: int, outer: str) -> bool:
        """Returns whether its lines run along the depth."""
        tiled, load = self.tiled, self.tiled.load(at)

        def nearness(coordinate: str) -> tuple[bool, int]:
            """Whether its lanes are one access, or else how many of them lie side by side."""
            places = [
                load.index.evaluate({**known, coordinate: n}) for n in range(self.unit.lanes + 1)
            ]
            runs = sum(abs(b - a) <= 2 for a, b in itertools.pairwise(places))
            return tiled.is_wide(load, tiled.lanes(coordinate, self.unit.lanes)), runs

        known = {n: r.high if n in tiled.sizes else 0 for n, r in tiled.facts.items()}
        deep = nearness("depth") >= nearness(outer)
        line, position = (outer, "depth") if deep else ("depth", outer)
        self.accessors.matrix(name, at, line, position, self.unit.lanes)
        return deep


class _AttentionPrinter(_Printer):
    module = "attention"

    def sides(self) -> dict[str, int]:
        head, width = head_sizes(self.kernel, self.unit)
        side = max(self.tiles.rows, self.tiles.columns)
        return {"query": side, "key": side, "depth": head, "width": width}

    def print(self) -> None:
        attention, tiles = self.kernel.attention, self.tiles
        assert attention is not None
        self._scores(attention)
        operands = {
            "Query": (attention.query, "query", "depth"),
            "Gradient": (attention.gradient, "query", "width"),
            "Key": (attention.key, "key", "depth"),
            "Value": (attention.value, "key", "width"),
        }
        for name, (at, line, position) in operands.items():
            if at is not None:
                self.accessors.matrix(name, at, line, position, self.unit.lanes)

        heads = head_sizes(self.kernel, self.unit)
        rows, scratch = tiles.rows // tiles.down, tiles.scratch(self.unit)
        shape = "Unit", rows, tiles.down, tiles.columns, *heads, scratch
        of_keys = attention.part == "keys"
        if attention.part == "forward":
            function, structs = _generic("Forward", *shape), ["Query", "Key", "Value"]
            structs += [self._result("Result", 0, "query", "width")]
            structs += [self._result("LogSum", 1, "query", None)]
            structs += [self._result("Correction", 2, "query", None)]
        else:
            function = _generic("Backward", *shape, int(of_keys))
            structs = [*operands][2:] + [*operands][:2] if of_keys else [*operands]
            first = ("KeyGradient", 0, "key") if of_keys else ("QueryGradient", 0, "query")
            structs += [self._result(*first, "depth")]
            structs += [self._result("ValueGradient", 1, "key", "width")]

        count = self.tiled.size("key" if of_keys else "query").ceil_div(tiles.rows)
        with self.entry(count):
            # Under a causal mask the last queries have most to do, so they go first.
            tile = "tile" if of_keys else f"int({self.text(count - 1)}) - tile"
            self.print_call(f"{function}.run", ["Scores", *structs], tile)

    def _result(self, name: str, position: int, row: str, column: str | None) -> str:
        kernel, field = self.kernel, self.fields.get(position)
        if field is None:
            return "Unwanted()"
        effects = [effect for effect in kernel.effects if field in kernel.closure(effect.inputs())]
        self.accessors.output(name, field, effects, row, column)
        return name

    def _scores(self, attention: Attention) -> None:
        accessors, both = self.accessors, ("query", "key")
        with accessors.struct("Scores", "IScores"):
            flags = {
                "CAUSAL": attention.causal,
                "BIASED": attention.bias is not None,
                "DROPS": attention.keep is not None,
            }
            for name, flag in flags.items():
                self.out.line(f"static const bool {name} = {literal(DType.BOOL, flag)};")
            for name, coordinate in (("queries", "query"), ("keys", "key")):
                with accessors.method(f"int {name}", ()):
                    self.out.line(f"return int({self.text(self.tiled.size(coordinate))});")
            accessors.number("float scale", attention.scale, (), "0")
            accessors.number("float bias", attention.bias, both, "0")
            accessors.number("int summary", attention.summary, both, "0")
            accessors.number("float keep", attention.keep, both, "1")
            accessors.number("float logSum", attention.log_sum, ["query"], "INFINITY")
            accessors.number("float delta", attention.delta, ["query"], "0")
