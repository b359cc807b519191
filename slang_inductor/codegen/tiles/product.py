"""Matrix products and convolutions: their coordinates, tiles, cost and shader."""

import functools
import itertools
import math
from collections.abc import Iterator

from slang_inductor.codegen.counts import ceil_div, power_above
from slang_inductor.codegen.passes.flatten import flatten
from slang_inductor.codegen.passes.scratch import Piece, Split
from slang_inductor.codegen.schedules.schedule import can_split
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.tiles.accessors import TileGeometry
from slang_inductor.codegen.tiles.algorithm import TEAMS, Extents, TiledAlgorithm
from slang_inductor.codegen.tiles.printer import TilePrinter, generic
from slang_inductor.codegen.tiles.schedule import Tiles, Unit
from slang_inductor.ir import (
    Axis,
    Call,
    Facts,
    Index,
    Kernel,
    Load,
    Rewriter,
    Scope,
    as_reduction,
    range_of,
)
from slang_inductor.ir.index import call, product

_SIDES = (16, 32, 64, 128, 256)
_PARTS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 26, 32, 52, 64, 104, 128, 256)
_LONGEST_SIDE = 2**30  # Coordinates have 32 bits.


class Product(TiledAlgorithm):
    typed_by = "first"

    def in_coordinates(self) -> Kernel:
        return self._flat

    @functools.cached_property
    def _flat(self) -> Kernel:
        """An axis that both factors follow is a batch. The innermost of the others is a column."""
        kernel = self.kernel
        names = [axis.name for axis in kernel.parallel]
        first, second = (kernel.dependence[self.node[role]] for role in ("first", "second"))
        own = [name for name in names if (name in first) != (name in second)]
        left, right = (second, first) if own and own[-1] in first else (first, second)
        coordinates = {
            "batch": [name for name in names if name in left and name in right],
            "row": [name for name in names if name not in right],
            "column": [name for name in names if name in right and name not in left],
        }
        return flatten(kernel, coordinates, {"depth": [axis.name for axis in kernel.reduced]})

    def split(self, tiles: Tiles) -> Split:
        """With parts, one kernel sums each, and a helper adds those and does the rest."""
        if tiles.part is None:
            return super().split(tiles)
        flat, result = self._flat, Split()
        [(at, total)] = as_reduction(flat).reductions.items()
        parts = Axis("part", flat.row_size.ceil_div(tiles.part))
        slot = Index.of("part")
        for axis in flat.parallel:
            slot = slot * axis.size + axis.name

        partial, merging = Rewriter(flat), Rewriter(flat)
        sums = [partial.field(partial.copy(at), total.dtypes[0])]
        size = parts.size * flat.rows
        merged = result.reduce_in_parts(
            total, size, (partial, sums, slot, Scope.ROW), (merging, slot)
        )
        merging.replace_state(at, merged)
        partial.copy_effects(each for each in flat.effects if each.scope is Scope.ELEMENT)
        merging.copy_effects(each for each in flat.effects if each.scope is Scope.ROW)
        result.pieces += [
            Piece(partial.finish(f"{flat.name}_part", (parts, *flat.parallel), flat.reduced)),
            Piece(merging.finish(f"{flat.name}_merge", flat.parallel, [parts]), is_helper=True),
        ]
        return result

    def _check_own_rules(self, tiles: Tiles) -> None:
        tiles.require(tiles.depth > 0, "a product has a depth")
        tiles.require(tiles.part is None or self._can_split, "the kernel can be split")

    @functools.cached_property
    def _can_split(self) -> bool:
        return can_split(as_reduction(self.kernel))

    def _working_quads(self, tiles: Tiles, unit: Unit) -> int:
        """Either way round, since that depends on the operands' strides."""
        sides = (tiles.rows, tiles.columns)
        return sum(max(unit.size(n, tiles.depth), unit.size(tiles.depth, n)) for n in sides)

    def options(self, extents: Extents) -> Iterator[Tiles]:
        """None for one row or column, where memory is the only limit."""
        sides = [extents[name] for name in ("row", "column", "depth")]
        if min(sides[:2]) <= 1 or max(sides) > _LONGEST_SIDE:
            return
        unit, most_threads = self.best_unit, self.costs.most_threads
        fewest = max(self.device.subgroup_size // unit.team, 1)
        heights, widths = (
            [side for side in _SIDES if side <= max(power_above(extents[name]), 16 * fewest)]
            for name in ("row", "column")
        )
        # For each team, and in flight for each thread. More threads hide a window's arithmetic.
        most_fragments, most_quads = (8, 8) if self._divisions else (16, 12)
        most_fragments = most_fragments if self.cooperative else 4
        for rows, columns, teams in itertools.product(heights, widths, TEAMS):
            threads = teams * unit.team
            if threads > most_threads or rows * columns > most_fragments * teams * unit.m * unit.n:
                continue
            # The squarer a team's share, the fewer fragments it loads.
            down = min(TEAMS[: teams.bit_length()], key=lambda n: rows / n + columns * n / teams)
            for depth in (2 * unit.k, 4 * unit.k):
                if (rows + columns) * depth <= most_quads * unit.lanes * threads:
                    shape = rows, columns, depth, down, teams // down
                    for part in self._parts(depth, extents):
                        yield Tiles(*shape, self.cooperative, part, lean=self.costs.lean)

    def _parts(self, step: int, extents: Extents) -> list[int | None]:
        """Splitting the sum helps only where the result has too few tiles to fill the device."""
        depth = extents["depth"]
        lengths = {ceil_div(depth, count * step) * step for count in _PARTS}
        is_thin = _results(extents) < self.device.processors * 4 * 128 * 128
        return [None, *sorted(n for n in lengths if is_thin and 128 <= n < depth)]

    @functools.cached_property
    def _divisions(self) -> int:
        """In each step, to find an element of a convolution's window."""
        flat = self._flat
        factors = (flat.values[at] for at in (flat.algorithm or self.node).operands[:2])
        indices = (each.index for each in factors if isinstance(each, Load))
        calls = {atom for index in indices for atom in index.atoms() if isinstance(atom, Call)}
        return sum("depth" in each.left.names() for each in calls)

    def registers(self, tiles: Tiles) -> int:
        unit, costs, threads = self.unit(tiles), self.costs, self.threads(tiles)
        staged = (tiles.rows + tiles.columns) * tiles.depth // unit.lanes
        spare = costs.cooperative_registers if tiles.cooperative else costs.plain_registers
        if tiles.lean:  # The fitted numbers include these.
            fragments = tiles.rows // tiles.down // unit.m + tiles.columns // tiles.across // unit.n
            spare += fragments * unit.operand_registers
            spare += 2 * self._divisions * ceil_div(staged, threads)
        return (tiles.rows * tiles.columns + 4 * staged) // threads + spare

    def cost(self, tiles: Tiles, extents: Extents) -> float:
        """In cycles of one processor, which runs its groups in waves of as many as fit."""
        unit, costs, rows, columns = self.best_unit, self.costs, tiles.rows, tiles.columns
        processors, threads = self.device.processors, tiles.down * tiles.across * unit.team
        parts = ceil_div(extents["depth"], tiles.part) if tiles.part else 1
        steps = ceil_div(tiles.part or extents["depth"], tiles.depth)
        groups = ceil_div(extents["row"], rows) * ceil_div(extents["column"], columns)
        groups = ceil_div(groups * extents["batch"] * parts, processors)

        staged = (rows + columns) * tiles.depth // unit.lanes  # quads
        loaded = (rows * tiles.across + columns * tiles.down) * tiles.depth // unit.lanes
        rate = costs.cooperative_rate if self.cooperative else costs.plain_rate
        staging = costs.staging + costs.division * self._divisions
        busy = rows * columns * tiles.depth / rate
        busy += staged * staging + loaded * costs.fragment_load + costs.step
        # A step waits for its loads, unless other groups fill the gap.
        alone = costs.latency + busy * max(costs.busy_threads / threads, 1) * costs.unhidden_share
        alone += staged / threads * self._divisions * costs.division_latency

        def wave(count: int) -> float:
            ending = max(count, costs.storing_threads / threads) * rows * columns / 4 + costs.ending
            return steps * max(count * busy, alone) + ending if count else 0

        together = self.device.processor_registers // (self.registers(tiles) * threads)
        together = min(max(together, 1), 8)
        merging = costs.merge + parts * _results(extents) / processors * costs.merge_for_a_result
        waves = groups // together * wave(together) + wave(groups % together)
        return waves + merging if tiles.part else waves

    def print(self, tiles: Tiles, sizes: Facts, misaligned: frozenset[str]) -> tuple[Shader, Index]:
        sides = {"row": tiles.rows, "column": tiles.columns, "depth": tiles.depth}
        geometry = TileGeometry(self.kernel, sizes, self.device, misaligned, sides)
        return _ProductPrinter(self, tiles, geometry, "matmul").print()


def _results(extents: Extents) -> int:
    return math.prod(extents[name] for name in ("batch", "row", "column"))


class _ProductPrinter(TilePrinter):
    def print(self) -> tuple[Shader, Index]:
        kernel, tiles, size, accessors = self.kernel, self.tiles, self.geometry.size, self.accessors
        left, right, term = self.node["first"], self.node["second"], self.node["term"]
        if "column" in kernel.dependence[left] or "row" in kernel.dependence[right]:
            left, right = right, left
        deep = [self._operand("Left", left, "row"), self._operand("Right", right, "column")]
        effects = [effect for effect in kernel.effects if effect.scope is Scope.ROW]
        accessors.output("Result", self.results[0], effects, "row", "column")
        # Without gaps, a term is the two factors' product and nothing more.
        has_gaps = {*kernel.values[term].inputs()} != {left, right}
        if has_gaps:
            with accessors.struct("Terms", "ITerms"):
                accessors.number("float term", term, [*self.geometry.sides], "0")

        counts = size("row").ceil_div(tiles.rows), size("column").ceil_div(tiles.columns)
        start = Index.of("part") * tiles.part if tiles.part else Index()
        stop = call("min", start + tiles.part, size("depth")) if tiles.part else size("depth")
        shape = tiles.rows, tiles.columns, tiles.depth, tiles.down, tiles.across
        with self.entry(product(counts)):
            place = f"tileOf(tile, {', '.join(f'uint({self.text(n)})' for n in counts)})"
            limits = [f"int({self.text(each)})" for each in (start, stop)]
            *factors, result = map(accessors.instance, ("Left", "Right", "Result"))
            if has_gaps:
                arguments = ", ".join([result, accessors.instance("Terms"), *limits])
                result = f"Recounting<Result, Terms>({arguments})"
            function = generic("Product", "Unit", *shape, *map(int, deep))
            self.print_call(f"{function}.run", [*factors, result, place, *limits])
        return self.finish()

    def _operand(self, name: str, at: int, outer: str) -> bool:
        """Returns whether its lines run along the depth."""
        geometry, kernel = self.geometry, self.kernel
        loads = (each for each in map(kernel.values.__getitem__, kernel.closure([at])))
        load = max(
            (each for each in loads if isinstance(each, Load)),
            key=lambda each: range_of(each.index, geometry.facts).high,
        )

        def nearness(coordinate: str) -> tuple[bool, int]:
            """Whether its lanes are one access, or else how many of them lie side by side."""
            places = [
                load.index.evaluate({**known, coordinate: n}) for n in range(self.unit.lanes + 1)
            ]
            runs = sum(abs(b - a) <= 2 for a, b in itertools.pairwise(places))
            return geometry.is_wide(load, geometry.lanes(coordinate, self.unit.lanes)), runs

        known = {n: r.high if n in geometry.sizes else 0 for n, r in geometry.facts.items()}
        deep = nearness("depth") >= nearness(outer)
        line, position = (outer, "depth") if deep else ("depth", outer)
        is_loaded = load is kernel.values[at]
        matrix = self.accessors.matrix if is_loaded else self.accessors.computed_matrix
        matrix(name, at, line, position, self.unit.lanes)
        return deep
