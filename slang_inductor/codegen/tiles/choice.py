"""Ranks the tiles for a kernel by an estimate of their time. The tuner tries the first few."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from slang_inductor.codegen.capabilities import Capabilities
from slang_inductor.codegen.rounding import ceil_div, power_above
from slang_inductor.codegen.schedule import IllegalSchedule
from slang_inductor.codegen.tiles import products
from slang_inductor.codegen.tiles.schedule import Tiles, Unit, head_sizes, unit_for
from slang_inductor.ir import Facts, Kernel, range_of
from slang_inductor.ir.index import product

_SIDES = (16, 32, 64, 128, 256)
_LONGEST_SIDE = 2**30  # Coordinates have 32 bits.
_REGISTERS = 65536  # for each processor
_MOST_THREADS = 256


def ranked(kernel: Kernel, sizes: Facts, device: Capabilities) -> list[Tiles]:
    """Empty where a reduction's schedule is better: with one row, memory is the only limit."""
    if not (kernel.attention or kernel.factors):
        return []
    cooperative = unit_for(kernel, device, True)
    unit = cooperative or Unit()
    extents = {axis.name: axis.size for axis in kernel.axes}
    if kernel.attention:
        queries, keys = (range_of(extents[name], sizes).high for name in ("query", "key"))
        shape = (keys, queries) if kernel.attention.part == "keys" else (queries, keys)
        model: _Product | _Attention = _Attention(kernel, device, unit, *shape)
    else:
        sides = [
            product(map(extents.__getitem__, o)) for o in products.coordinates(kernel).values()
        ]
        batch, *shape_ = (range_of(side, sizes).high for side in (*sides, kernel.row_size))
        if min(shape_[:2]) <= 1 or max(shape_) > _LONGEST_SIDE:
            return []
        model = _Product(device, unit, batch, *shape_)
    return sorted(_legal(model.options(bool(cooperative)), kernel, device), key=model.cost)


def _legal(options: Iterable[Tiles], kernel: Kernel, device: Capabilities) -> Iterator[Tiles]:
    for tiles in options:
        with contextlib.suppress(IllegalSchedule):
            tiles.check(kernel, device)
            yield tiles


@dataclasses.dataclass
class _Product:
    device: Capabilities
    unit: Unit
    batch: int
    rows: int
    columns: int
    depth: int

    def options(self, cooperative: bool) -> Iterator[Tiles]:
        unit = self.unit
        least = max(self.device.subgroup_size // unit.team, 1)
        down_sides, across_sides = (
            [side for side in _SIDES if side <= max(power_above(size), 16 * least)]
            for size in (self.rows, self.columns)
        )
        most_sums = 128 if cooperative else 64  # for each thread
        for rows, columns, teams in itertools.product(down_sides, across_sides, (1, 2, 4, 8, 16)):
            threads = teams * unit.team
            sums = rows * columns // threads
            if threads > _MOST_THREADS or sums > most_sums:
                continue
            # The squarer a team's share, the fewer fragments it loads.
            downs = (n for n in (1, 2, 4, 8, 16) if n <= teams)
            down = min(downs, key=lambda n: rows / n + columns * n / teams)
            for depth in (32, 64) if cooperative else (8, 16, 32):
                in_flight = (rows + columns) * depth // unit.lanes // threads * 4
                if in_flight <= 48:
                    for buffers, part in itertools.product((2, 1), self._parts(depth)):
                        across = teams // down
                        yield Tiles(rows, columns, depth, down, across, cooperative, buffers, part)

    def _parts(self, depth: int) -> list[int | None]:
        counts = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
        lengths = {ceil_div(self.depth, count * depth) * depth for count in counts}
        thin = self.batch * self.rows * self.columns < self.device.processors * 4 * 128 * 128
        return [None, *sorted(n for n in lengths if thin and 128 <= n < self.depth)]

    def cost(self, tiles: Tiles) -> float:
        """In cycles of one processor, with the rates of a large GPU."""
        unit, rows, columns = self.unit, tiles.rows, tiles.columns
        threads = tiles.down * tiles.across * unit.team
        parts = ceil_div(self.depth, tiles.part) if tiles.part else 1
        groups = self.batch * parts * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)
        each = ceil_div(groups, self.device.processors)
        staged = (rows + columns) * tiles.depth // unit.lanes  # quads
        registers = (rows * columns + 4 * staged) // threads + 64
        together = min(each, _REGISTERS // (registers * threads), 8) or 1

        fragments = (rows * tiles.across + columns * tiles.down) * tiles.depth // unit.lanes
        multiplying = rows * columns * tiles.depth / (2200 if tiles.cooperative else 110)
        busy = multiplying + fragments / (16 if tiles.cooperative else 32) + staged / 4
        # A step waits for its loads and barriers, unless other groups fill the gap.
        wait = 300 if tiles.buffers == 2 else 400
        step = max(together * (busy + wait / 10), busy + wait, 800)
        steps = ceil_div(tiles.part or self.depth, tiles.depth)
        ending = together * rows * columns / 8 + 1500
        merging = 6000 + parts * self.batch * self.rows * self.columns / self.device.processors / 2
        return each / together * (steps * step + ending) + (merging if tiles.part else 0)


@dataclasses.dataclass
class _Attention:
    kernel: Kernel
    device: Capabilities
    unit: Unit
    rows: int
    columns: int

    def options(self, cooperative: bool) -> Iterator[Tiles]:
        unit = self.unit
        for fragments, teams, columns in itertools.product((1, 2), (1, 2, 4, 8), (16, 32, 64, 128)):
            if teams * unit.team <= _MOST_THREADS:
                yield Tiles(fragments * teams * unit.m, columns, 0, teams, 1, cooperative)

    def cost(self, tiles: Tiles) -> float:
        """Of all scores, padding included. Registers that spill cost most."""
        unit, attention = self.unit, self.kernel.attention
        assert attention is not None
        head, width = head_sizes(self.kernel, unit)
        own = tiles.rows // tiles.down
        sums = {
            "forward": width + tiles.columns + 2 * unit.n,
            "queries": head + 2 * tiles.columns,
            "keys": head + width + 2 * tiles.columns,
        }[attention.part]
        held = (head + width * (attention.part != "forward")) // 2 * tiles.cooperative
        in_flight = tiles.columns * (head + width) * 4 // unit.lanes // (tiles.down * unit.team)
        registers = own * (sums + held) // unit.team + in_flight + 40
        padded = (ceil_div(self.rows, tiles.rows) * ceil_div(self.columns, tiles.columns)) * (
            tiles.rows * tiles.columns
        )
        overheads = 1 + 8 / own + 32 / tiles.rows + 16 / tiles.columns
        return padded * overheads * max(registers / 240, 1) ** 4
