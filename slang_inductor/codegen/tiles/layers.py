"""A chain of narrow layers as one kernel. `layers.slang` has the algorithm.

The algorithm's own axes are `row`, and `width0` to `widthN` for its input and each layer's sums.
The kernel's parallel axis counts stretches of the rows. Its operands are `input` and, for each
layer L, `weightL`, perhaps `biasL`, and but for the last `activationL`. Its result is the last
sums. With the option "exact", products of float32 have all of its precision.

With the option "backward" it also takes `gradient` and each `slopeL`. Its results are then the
input's gradient and, for each layer, a stretch's share of the weight's and of the bias's.
"""

from collections.abc import Iterator

from slang_inductor.codegen.printing.body import Wanted
from slang_inductor.codegen.printing.expressions import element_type, literal
from slang_inductor.codegen.schedules.lanes import Lanes
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.tiles.accessors import TileGeometry
from slang_inductor.codegen.tiles.algorithm import Extents, TiledAlgorithm
from slang_inductor.codegen.tiles.network import STRETCH, Network
from slang_inductor.codegen.tiles.printer import TilePrinter, generic
from slang_inductor.codegen.tiles.schedule import Tiles, Unit
from slang_inductor.description import Description
from slang_inductor.ir import DType, Facts, Index, Kernel, Load
from slang_inductor.ir.index import call

SUM, GRADIENT = "sum", "gradient"
"""Ops without operands. They stand for the arguments of an activation and of its slope."""

_NO_SIDE = 2**31  # It divides no size, so every access is guarded.


class Layers(TiledAlgorithm):
    typed_by = "weight0"

    def __init__(self, kernel: Kernel, device: Description) -> None:
        super().__init__(kernel, device)
        widths = tuple(axis.size.constant or 0 for axis in self.node.axes[1:])
        flags = (name in self.node.options for name in ("backward", "exact"))
        self.network = Network(device, self.dtype, widths, *flags)

    def in_coordinates(self) -> Kernel:
        return self.kernel

    @property
    def shared_limit(self) -> int:
        return self.network.shared_limit

    def resident(self, tiles: Tiles) -> int | None:
        return self.network.together(tiles) or None

    def operand_dtype(self, tiles: Tiles) -> DType:
        return self.network.operand_dtype(tiles)

    def options(self, extents: Extents) -> Iterator[Tiles]:
        return iter(self.network.options())

    def cost(self, tiles: Tiles, extents: Extents) -> float:
        return self.network.cost(tiles)

    def registers(self, tiles: Tiles) -> int:
        return self.network.registers(tiles)

    def _check_own_rules(self, tiles: Tiles) -> None:
        unit = self.unit(tiles)
        is_stacked = (tiles.depth, tiles.across, tiles.lean) == (0, 1, False)
        tiles.require(is_stacked, "layers have no depth, and their teams are one below another")
        is_whole = unit.k <= tiles.rows == tiles.down * unit.m <= STRETCH
        tiles.require(is_whole, "each team has one fragment's rows, and all fit in a stretch")

    def _working_quads(self, tiles: Tiles, unit: Unit) -> int:
        return self.network.memory(tiles).end

    def quads(self, tiles: Tiles) -> int:
        return self._working_quads(tiles, self.unit(tiles))

    def print(self, tiles: Tiles, sizes: Facts, misaligned: frozenset[str]) -> tuple[Shader, Index]:
        sides = {axis.name: _NO_SIDE for axis in self.kernel.axes}
        geometry = TileGeometry(self.kernel, sizes, self.device, misaligned, sides)
        return _LayersPrinter(self, tiles, geometry).print()


class _LayersPrinter(TilePrinter):
    def __init__(self, algorithm: Layers, tiles: Tiles, geometry: TileGeometry) -> None:
        super().__init__(algorithm, tiles, geometry, "layers")
        self.network = network = algorithm.network
        self.memory, self.padded = network.memory(tiles), network.padded(self.unit)
        self.layers = range(len(network.widths) - 1)
        self.learning = [n for n in self.layers if {1 + 2 * n, 2 + 2 * n} & self.results.keys()]

    def print(self) -> tuple[Shader, Index]:
        line, instance, last = self.out.line, self.accessors.instance, len(self.layers)
        self._print_operands()
        if self.network.is_backward:
            result = self.result("InputGradient", 0, "row", "width0")
        else:
            result = self.result("Result", 0, "row", f"width{last}")
        gradients = {
            n: (
                self.result(f"WeightGradient{n}", 1 + 2 * n, f"width{n + 1}", f"width{n}"),
                self.result(f"BiasGradient{n}", 2 + 2 * n, f"width{n + 1}", None),
            )
            for n in self.learning
        }
        rows, [stretches] = self.geometry.size("row"), self.kernel.parallel
        length = rows.ceil_div((stretches.size.constant or 1) * STRETCH) * STRETCH
        with self.entry(Index.of(1)):
            for n in self.layers:
                line(f"Layer{n}.load({instance(f'Weight{n}')}, {instance(f'Bias{n}')});")
            line("finishLoading<Plan>();")
            self._print_learnt()
            line(f"let start = int({self.text(length * 'batch')});")
            line(f"let stop = int({self.text(call('min', length * 'batch' + length, rows))});")
            line(f"Fetched<Plan, {self.padded[0]}> input;")
            line(f"input.fetch({instance('Input')}, ownRow<Plan>(start));")
            with self.out.block(f"for (int top = start; top < stop; top += {self.tiles.rows})"):
                line("let row = ownRow<Plan>(top);")
                line("let rows = stop - row;")
                (self._print_backward if self.network.is_backward else self._print_forward)(result)
            for n, outputs in gradients.items():
                line(f"learnt{n}.store({', '.join(outputs)});")
        return self.finish()

    def _print_operands(self) -> None:
        node, accessors = self.node, self.accessors
        self._print_source("Input", "input", "row", "width0", self.unit.lanes)
        if self.network.is_backward:
            last = f"width{len(self.layers)}"
            self._print_source("Gradient", "gradient", "row", last, self.unit.lanes)
        for n in self.layers:
            into, out = f"width{n}", f"width{n + 1}"
            self._print_source(f"Weight{n}", f"weight{n}", out, into, self.unit.lanes)
            self._print_source(f"Bias{n}", f"bias{n}", "batch", out, 1)
        for n in self.layers[:-1]:
            with accessors.struct(f"Activation{n}", "IActivation"):
                accessors.number("float of", node[f"activation{n}"], (), "0", [SUM])
                if (slope := node.get(f"slope{n}")) is not None:
                    accessors.number("override float slope", slope, (), "0", [SUM, GRADIENT])

    def _print_source(self, name: str, role: str, row: str, column: str, most_lanes: int) -> None:
        """An `ISource`. One that the kernel lacks is all zeros."""
        geometry, accessors, at = self.geometry, self.accessors, self.node.get(role)
        count = max(n for n in (1, 2, 4, 8) if n <= most_lanes and geometry.is_multiple(column, n))
        lanes = geometry.lanes(column, count)
        with accessors.struct(name, "ISource"):
            self.out.line(f"static const int LANES = {count};")
            more = ", int first, inout Encoded neighbours"
            with accessors.method("void load", (row, column), more):
                if at is not None:
                    self.body.print(
                        accessors.cursor(lanes, (row, column)), self._wanted(at, lanes, row)
                    )

    def _wanted(self, at: int, lanes: Lanes, row: str) -> Wanted:
        kernel, value, axes = self.kernel, self.kernel.values[at], {row, lanes.coordinate}
        checks = [each for each in kernel.checks if kernel.dependence[each.condition] <= axes]
        wanted, packet = Wanted([at], checks), self.body.name(at)
        if not (isinstance(value, Load) and self.geometry.is_wide(value, lanes)):
            lane = "lane" if lanes.count > 1 else 0
            wanted.before_lanes.append(f"float values[{lanes.count}];")
            wanted.each_lane.append(lambda names: self.out.line(f"values[{lane}] = {names[at]};"))
            packet = f"{generic('pack', element_type(self.algorithm.dtype), lanes.count)}(values)"
        wanted.after_lanes.append(f"neighbours.set(first, {packet});")
        return wanted

    def print_unit(self) -> None:
        super().print_unit()
        line, tiles, memory, network = self.out.line, self.tiles, self.memory, self.network
        numbers = {"teams": tiles.down, "pieces": network.pieces(tiles), **memory._asdict()}
        # A forward's rows never meet, so what is made of those that do not exist goes nowhere.
        is_ragged = network.is_backward and not self.geometry.is_multiple("row", tiles.rows)
        with self.out.block("struct Plan : IPlan"):
            line("typealias U = Unit;")
            line(f"typealias E = {element_type(network.dtype)};")
            line(f"static const bool RAGGED = {literal(DType.BOOL, is_ragged)};")
            for name, number in numbers.items():
                if name not in ("weights", "biases", "end"):
                    line(f"static const int {name.upper()} = {number};")
        line()
        for n in self.layers:
            shape = *self.padded[n : n + 2], *network.widths[n : n + 2]
            layer = generic("Layer", "Plan", *shape, memory.weights[n], memory.biases[n])
            line(f"typealias Layer{n} = {layer};")
        line()

    def _print_learnt(self) -> None:
        shares = self.network.shares(self.tiles)
        for n in self.learning:
            is_biased = literal(DType.BOOL, 2 + 2 * n in self.results)
            kind = generic("Learnt", "Plan", *self.padded[n : n + 2], shares[n][0], is_biased)
            self.out.line(f"var learnt{n} = {kind}();")

    def _activated(self, sums: str, layer: int) -> str:
        return f"{sums}.activated({self.accessors.instance(f'Activation{layer}')}, rows)"

    def _print_sums(self, count: int) -> None:
        for n in range(count):
            call = f"of({self._activated(f'sums{n - 1}', n - 1)})" if n else "ofStashed()"
            self.out.line(f"let sums{n} = Layer{n}.{call};")
            if self.network.is_backward:
                self.out.line(f"let kept{n} = sums{n}.kept();")

    def _print_next_input(self) -> None:
        self.out.line("input.stash(Lines<Plan>.inputs());")
        step, source = self.tiles.rows, self.accessors.instance("Input")
        self.out.line(f"if (top + {step} < stop) input.fetch({source}, row + {step});")

    def _print_forward(self, result: str) -> None:
        self._print_next_input()
        self._print_sums(len(self.layers))
        self.out.line(f"sums{self.layers[-1]}.store({result}, row);")

    def _print_backward(self, result: str) -> None:
        line, instance = self.out.line, self.accessors.instance
        line(f"Fetched<Plan, {self.padded[-1]}> gradient{self.layers[-1]};")
        line(f"gradient{self.layers[-1]}.fetch({instance('Gradient')}, row);")
        if 0 in self.learning:
            line("input.stash(Lines<Plan>.inputs());")
        else:
            self._print_next_input()
        self._print_sums(len(self.layers) - 1)
        for n in reversed(self.layers):
            line()
            line(f"gradient{n}.stash(Lines<Plan>.gradients());")
            if n in self.learning:
                if n:
                    inputs = self._activated(f"kept{n - 1}.sums()", n - 1)
                    line(f"{inputs}.stash(Lines<Plan>.inputs());")
                else:
                    self._print_next_input()
                line(f"learnt{n}.add();")
            if n:
                arguments = f"{instance(f'Activation{n - 1}')}, Layer{n}.back(), rows"
                line(f"let gradient{n - 1} = kept{n - 1}.sums().sloped({arguments});")
            elif 0 in self.results:
                line(f"Layer0.back().store({result}, row);")
