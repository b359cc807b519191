"""Attention for a few queries over one part of the keys. `decoding.slang` has the algorithm.

Its axes and operands are those of attention. Of its tiles, `rows` counts queries, `columns` the
keys of a step, and `down` the teams that share those. A team has a thread for each quad of a key.
"""

import itertools
from collections.abc import Iterator

from slang_inductor.codegen.counts import ceil_div, power_above
from slang_inductor.codegen.passes.flatten import flatten
from slang_inductor.codegen.printing.expressions import element_type
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.tiles.accessors import TileGeometry
from slang_inductor.codegen.tiles.algorithm import Extents, TiledAlgorithm
from slang_inductor.codegen.tiles.printer import TilePrinter, generic
from slang_inductor.codegen.tiles.schedule import QUAD, Tiles, Unit
from slang_inductor.ir import Facts, Index, Kernel

_LONGEST_STEP = 256
_SPARE_REGISTERS = 40
# In instructions: the wait for a step's loads, and merging the teams' sums for one query.
_STEP, _MERGE = 200, 60
_BUSY_THREADS = 1024


class Decoding(TiledAlgorithm):
    typed_by = "query"

    def in_coordinates(self) -> Kernel:
        return flatten(self.kernel, {"batch": [axis.name for axis in self.kernel.parallel]}, {})

    @property
    def _plain(self) -> Unit:
        lanes = QUAD // self.dtype.itemsize
        head = max(axis.size.constant or 1 for axis in self.node.axes[2:])
        team = power_above(ceil_div(head, lanes))
        return Unit(m=1, n=1, k=1, team=team, lanes=lanes)

    def unit(self, tiles: Tiles) -> Unit:
        return self._plain

    def check(self, tiles: Tiles) -> None:
        self._check_own_rules(tiles)
        self._check_group(tiles)

    def _check_own_rules(self, tiles: Tiles) -> None:
        is_plain = tiles == Tiles(tiles.rows, tiles.columns, down=tiles.down)
        tiles.require(is_plain and tiles.columns >= tiles.down, "each plain team has a key")

    def _working_quads(self, tiles: Tiles, unit: Unit) -> int:
        subgroup, threads = self.device.subgroup_size, self.threads(tiles)
        lines = threads // max(subgroup, unit.team) * tiles.rows * (unit.team * unit.lanes + 2)
        products = tiles.rows * threads // subgroup if unit.team > subgroup else 0
        return ceil_div(lines + products, 4)

    def quads(self, tiles: Tiles) -> int:
        return self._working_quads(tiles, self._plain)

    def options(self, extents: Extents) -> Iterator[Tiles]:
        for rows, threads, keys in itertools.product((1, 2, 4), (32, 64, 128, 256), (1, 2, 4)):
            teams = max(threads // self._plain.team, 1)
            if rows <= power_above(extents["query"]) and teams * keys <= _LONGEST_STEP:
                yield Tiles(rows, teams * keys, down=teams)

    def registers(self, tiles: Tiles) -> int:
        keys = tiles.columns // tiles.down
        return tiles.rows * (2 * self._plain.lanes + 2 + keys) + 8 * keys + _SPARE_REGISTERS

    def cost(self, tiles: Tiles, extents: Extents) -> float:
        """A thread's instructions, or a share of all where they keep the processors busy."""
        keys, threads = tiles.columns // tiles.down, self.threads(tiles)
        steps, lanes = ceil_div(extents["key"], tiles.columns), self._plain.lanes
        own = steps * (keys * (2 * lanes + tiles.rows * (2 * lanes + 12)) + _STEP)
        own += tiles.rows * _MERGE
        groups = extents["batch"] * ceil_div(extents["query"], tiles.rows)
        return own * max(groups * threads / (self.device.processors * _BUSY_THREADS), 1)

    def print(self, tiles: Tiles, sizes: Facts, misaligned: frozenset[str]) -> tuple[Shader, Index]:
        head = self._plain.team * self._plain.lanes
        sides = {"query": tiles.rows, "key": tiles.columns, "depth": head, "width": head}
        geometry = TileGeometry(self.kernel, sizes, self.device, misaligned, sides)
        return _DecodingPrinter(self, tiles, geometry, "decoding").print()


class _DecodingPrinter(TilePrinter):
    has_unit = False

    def print(self) -> tuple[Shader, Index]:
        accessors, node, tiles, unit = self.accessors, self.node, self.tiles, self.unit
        with accessors.struct("Mask", "IMask"):
            with accessors.method("int keys", ()):
                self.out.line(f"return int({self.text(self.geometry.size('key'))});")
            accessors.number("float scale", node["scale"], (), "0")
            accessors.number("float bias", node["bias"], ("query", "key"), "-INFINITY")
        accessors.matrix("Query", node["query"], "query", "depth", unit.lanes)
        accessors.matrix("Key", node["key"], "key", "depth", unit.lanes)
        accessors.matrix("Value", node["value"], "key", "width", unit.lanes)
        results = [
            self.result("Result", 0, "query", "width", wide=False),
            self.result("Largest", 1, "query", None),
            self.result("Total", 2, "query", None),
        ]
        near = max(self.geometry.device.subgroup_size // unit.team, 1)
        shape = tiles.rows, unit.team, tiles.down, near, tiles.columns // tiles.down
        function = generic("Decode", element_type(self.algorithm.dtype), *shape)
        with self.entry(self.geometry.size("query").ceil_div(tiles.rows)):
            inputs = map(accessors.instance, ("Mask", "Query", "Key", "Value"))
            self.print_call(f"{function}.run", [*inputs, *results, "tile"])
        return self.finish()
