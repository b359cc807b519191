"""Attention: its tiles, cost and shader. A group keeps queries, or keys, and streams the others.

The algorithm's own axes are `query`, `key`, and the positions `depth` in a key and `width` in a
value. The kernel's parallel axes pick a head. `attention.slang` describes the operands. Its options
are "causal", "in blocks" and "only hides", where they hold, and one of these parts:

| part    | results                                                |
|---------|--------------------------------------------------------|
| forward | the result, and each row's log sum, correction and peak |
| queries | the query's gradient, without the scale                |
| keys    | the key's gradient, without the scale, and the value's |
"""

import itertools
import math
from collections.abc import Iterator

from slang_inductor.codegen.counts import ceil_div
from slang_inductor.codegen.passes.flatten import flatten
from slang_inductor.codegen.printing.expressions import literal
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.tiles.accessors import TileGeometry
from slang_inductor.codegen.tiles.algorithm import TEAMS, Extents, TiledAlgorithm
from slang_inductor.codegen.tiles.printer import TilePrinter, generic
from slang_inductor.codegen.tiles.schedule import QUAD, Tiles, Unit
from slang_inductor.description import Description
from slang_inductor.ir import Algorithm, DType, Facts, Index, Kernel, Store

MASK_BLOCK = 32  # BLOCK in attention/scores.slang
LARGE_BLOCK = 128
SCORE, SCORE_GRADIENT = "score", "gradient"
"""Ops without operands. They stand for the arguments of the roles `modified` and `slope`."""

# For each height of a plain block, the shared memory that it reads for a product, as a ratio.
_READS = {4: 1.0, 2: 1.5, 1: 2.5}
# A lean thread's registers beside its sums and loads, as AMD's and Intel's compilers count them.
_PLAIN_SPARE, _COOPERATIVE_SPARE = 56, 112
_JOINED_SPARE = 28
_PANEL_ALIGNMENT = 64  # quads, as in tiles/joined.slang
_RESERVED_BYTES = 1024  # CUDA's own shared memory, for each group


def _head_sizes(attention: Algorithm, unit: Unit) -> tuple[int, int]:
    """Of a key and of a value, in whole fragments. Lowering makes both constant."""
    *_, depth, width = (unit.padded(axis.size.constant or 0) for axis in attention.axes)
    return depth, width


class Attention(TiledAlgorithm):
    typed_by = "query"

    def __init__(self, kernel: Kernel, device: Description) -> None:
        super().__init__(kernel, device)
        self.joins = self.cooperative and device.joined_teams > 1

    @property
    def shared_limit(self) -> int:
        return self.device.tile_bytes or self.device.shared_bytes

    def in_coordinates(self) -> Kernel:
        return flatten(self.kernel, {"batch": [axis.name for axis in self.kernel.parallel]}, {})

    def _check_own_rules(self, tiles: Tiles) -> None:
        is_stacked = (tiles.depth, tiles.across) == (0, 1)
        tiles.require(is_stacked, "attention has no depth, and its teams are one below another")
        side = max(tiles.rows, tiles.columns)
        is_within = side <= LARGE_BLOCK or "in blocks" not in self.node.options
        tiles.require(is_within, "a step stays within a block of the mask")
        if tiles.joined:
            tiles.require(tiles.down % self.device.joined_teams == 0, "all teams are joined")
            is_low = tiles.rows == tiles.down * self.unit(tiles).m
            tiles.require(is_low, "a joined team is one fragment high")

    def _working_quads(self, tiles: Tiles, unit: Unit) -> int:
        heads = _head_sizes(self.node, unit)
        stages = 2 if self.copies(tiles) else 1

        def operand(lines: int, length: int) -> int:
            if tiles.joined:
                return ceil_div(lines * length // unit.lanes, _PANEL_ALIGNMENT) * _PANEL_ALIGNMENT
            return unit.size(lines, length)

        loading = operand(tiles.rows, max(heads)) if tiles.cooperative else 0
        step = stages * sum(operand(tiles.columns, size) for size in heads)
        vectors = stages * max(tiles.rows, tiles.columns) // 2 + (unit.m + unit.n) // 4
        kept = sum(operand(tiles.rows, size) for size in self._kept_sizes(tiles, unit))
        return max(loading, kept + step + vectors + tiles.down * self.team_quads(tiles))

    def team_quads(self, tiles: Tiles) -> int:
        """The shared memory that a team has to itself. CUDA's tensor cores need none."""
        unit, rows = self.unit(tiles), tiles.rows // tiles.down
        weights = unit.size(rows, tiles.columns, 4)
        if tiles.cooperative:
            weights += unit.size(rows, tiles.columns)
        totals = 0 if self.copies(tiles) else unit.size(unit.m, unit.n, 4) + unit.m // 4
        return max(totals, 0 if unit.converts else weights)

    def copies(self, tiles: Tiles) -> bool:
        return tiles.cooperative and self.device.copies_tiles

    def _kept_sizes(self, tiles: Tiles, unit: Unit) -> tuple[int, ...]:
        """Of the group's own operands that stay in shared memory."""
        stays = tiles.cooperative and (tiles.lean or tiles.joined)
        heads = _head_sizes(self.node, unit) if stays else ()
        return heads[:1] if "forward" in self.node.options else heads

    def options(self, extents: Extents) -> Iterator[Tiles]:
        """Large heads may leave room only for plain teams with low blocks."""
        lean, kinds = self.costs.lean, {(self.cooperative, 4): self.best_unit}
        if lean:
            kinds |= {(False, height): Unit(team=64 // height) for height in _READS}
        for (cooperative, height), unit in kinds.items():
            for stacked, teams, width in itertools.product((1, 2), TEAMS[:4], (1, 2, 4, 8)):
                if teams * unit.team <= self.costs.most_threads:
                    shape = stacked * teams * unit.m, width * unit.n, 0, teams, 1
                    yield Tiles(*shape, cooperative, height=height, lean=lean)
        for teams, width in itertools.product((4, 8) if self.joins else (), (2, 4, 8)):
            unit = self.best_unit
            yield Tiles(teams * unit.m, width * unit.n, 0, teams, 1, True, joined=True)

    def registers(self, tiles: Tiles) -> int:
        unit = self.unit(tiles)
        depth, width = heads = _head_sizes(self.node, unit)
        if "forward" in self.node.options:
            columns = width + tiles.columns + (0 if tiles.joined else 2 * unit.n)
        else:
            columns = sum(heads[at] for at in self.results) + 2 * tiles.columns
        sums = tiles.rows // tiles.down // unit.m * columns // unit.n * unit.sum_registers
        if tiles.joined:
            return sums + _JOINED_SPARE
        staged = 4 * tiles.columns * (depth + width) // unit.lanes // self.threads(tiles)
        return sums + staged + (_COOPERATIVE_SPARE if tiles.cooperative else _PLAIN_SPARE)

    def resident(self, tiles: Tiles) -> int | None:
        """Joined teams wait for their products, and other groups must fill that time."""
        if not tiles.joined:
            return None
        device, own = self.device, QUAD * self.quads(tiles) + _RESERVED_BYTES
        in_registers = device.processor_registers // (self.threads(tiles) * self.registers(tiles))
        return max(min(in_registers, (device.tile_bytes + _RESERVED_BYTES) // own), 1)

    def cost(self, tiles: Tiles, extents: Extents) -> float:
        """The scores that it computes, padding included, at a price for leaving the best shape."""
        unit, sides = self.unit(tiles), (extents["query"], extents["key"])
        rows, columns = sides[::-1] if "keys" in self.node.options else sides
        scores = ceil_div(rows, tiles.rows) * ceil_div(columns, tiles.columns)
        # Registers limit it. With large heads, more threads share the loads that are in flight.
        # A joined backward fills a processor with two small groups, which wait at different times.
        is_small = sum(_head_sizes(self.node, unit)) <= 128
        teams = 4 if is_small or (tiles.joined and "forward" not in self.node.options) else 8
        ratios = (
            tiles.rows / (tiles.down * unit.m),
            tiles.down / teams,
            tiles.columns / (unit.n * (4 if tiles.cooperative else 1)),
        )
        distance = sum(abs(math.log2(ratio)) * (2 if ratio > 1 else 1) for ratio in ratios)
        price = 0.6 if tiles.joined else 1.0 if tiles.cooperative else _READS[tiles.height]
        if self.cooperative and not tiles.cooperative:
            price *= self.costs.cooperative_rate / self.costs.plain_rate
        return float(scores * tiles.rows * tiles.columns * 1.2**distance * price)

    def print(self, tiles: Tiles, sizes: Facts, misaligned: frozenset[str]) -> tuple[Shader, Index]:
        depth, width = _head_sizes(self.node, self.unit(tiles))
        side = max(tiles.rows, tiles.columns)
        sides = {"query": side, "key": side, "depth": depth, "width": width}
        geometry = TileGeometry(self.kernel, sizes, self.device, misaligned, sides)
        return _AttentionPrinter(self, tiles, geometry, "attention").print()


class _AttentionPrinter(TilePrinter):
    algorithm: Attention

    def print(self) -> tuple[Shader, Index]:
        node, tiles = self.node, self.tiles
        self._print_scores()
        matrices = {
            "Query": ("query", "query", "depth"),
            "Gradient": ("gradient", "query", "width"),
            "Key": ("key", "key", "depth"),
            "Value": ("value", "key", "width"),
        }
        copied = self.algorithm.copies(tiles)
        for name, (role, line, position) in matrices.items():
            if role in node.roles:
                self.accessors.matrix(name, node[role], line, position, self.unit.lanes, copied)

        heads, scratch = _head_sizes(node, self.unit), self.algorithm.team_quads(tiles)
        shape = "Unit", tiles.rows // tiles.down, tiles.down, tiles.columns, *heads, scratch
        of_keys = "keys" in node.options
        if "forward" in node.options:
            function, operands = generic("Forward", *shape), ["Query", "Key", "Value"]
            results = [
                self.result("Result", 0, "query", "width"),
                self.result("LogSum", 1, "query", None),
                self.result("Correction", 2, "query", None),
                self.result("Largest", 3, "query", None),
            ]
        else:
            # The side that a group keeps comes first.
            queries, keys = ["Query", "Gradient"], ["Key", "Value"]
            function = generic("Backward", *shape, int(of_keys))
            operands = keys + queries if of_keys else queries + keys
            first = ("KeyGradient", 0, "key") if of_keys else ("QueryGradient", 0, "query")
            results = [
                self.result(*first, "depth"),
                self.result("ValueGradient", 1, "key", "width"),
            ]

        count = self.geometry.size("key" if of_keys else "query").ceil_div(tiles.rows)
        with self.entry(count):
            # Under a causal mask the last queries have most to do, so they go first.
            tile = "tile" if of_keys else f"int({self.text(count - 1)}) - tile"
            inputs = map(self.accessors.instance, ["Scores", *operands])
            self.print_call(f"{function}.run", [*inputs, *results, tile])
        return self.finish()

    def _print_scores(self) -> None:
        accessors, node, both = self.accessors, self.node, ("query", "key")
        kernel, results = self.kernel, {*self.results.values()}
        stores = (effect for effect in kernel.effects if isinstance(effect, Store))
        additions = [each for each in stores if results.isdisjoint(kernel.closure(each.inputs()))]
        with accessors.struct("Scores", "IScores"):
            flags = {
                "CAUSAL": "causal" in node.options,
                "BIASED": "bias" in node.roles,
                "ADDS": "bias" in node.roles and "only hides" not in node.options,
                "DROPS": "seed" in node.roles,
                "MODIFIES": "modified" in node.roles,
                "CONTRIBUTES": bool(additions),
            }
            for name, flag in flags.items():
                self.out.line(f"static const bool {name} = {literal(DType.BOOL, flag)};")
            for name, coordinate in (("queries", "query"), ("keys", "key")):
                with accessors.method(f"int {name}", ()):
                    self.out.line(f"return int({self.text(self.geometry.size(coordinate))});")
            accessors.number("float scale", node["scale"], (), "0")
            if (modified := node.get("modified")) is not None:
                accessors.number("override float modified", modified, both, "0", [SCORE])
            if (slope := node.get("slope")) is not None:
                given = SCORE, SCORE_GRADIENT
                accessors.number("override float slope", slope, both, "0", given, additions)
            accessors.number("float bias", node.get("bias"), both, "0")
            accessors.number("int summary", node.get("summary"), both, "0")
            if "empty" in node.roles:
                accessors.number("override float empty", node["empty"], (), "0")
            if "seed" in node.roles:
                accessors.number("override float dropout", node["dropout"], (), "0")
                accessors.number("override int64_t seed", node["seed"], (), "0")
            accessors.number("float logSum", node.get("log_sum"), ["query"], "INFINITY")
            accessors.number("float delta", node.get("delta"), ["query"], "0")
