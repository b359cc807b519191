"""Ranks the tiles for a kernel by an estimate of their time. The tuner tries the first few."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from slang_inductor.codegen.capabilities import Capabilities
from slang_inductor.codegen.rounding import ceil_div, power_above
from slang_inductor.codegen.schedule import IllegalSchedule
from slang_inductor.codegen.tiles import products
from slang_inductor.codegen.tiles.schedule import Tiles, Unit, head_sizes, unit_for
from slang_inductor.ir import Call, Facts, Kernel, Load, range_of

_SIDES = (16, 32, 64, 128, 256)
_TEAMS = (1, 2, 4, 8, 16)
_PARTS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 26, 32, 52, 64, 104, 128, 256)
_LONGEST_SIDE = 2**30  # Coordinates have 32 bits.
_REGISTERS = 65536  # for each processor
_MOST_THREADS = 256


def ranked(kernel: Kernel, sizes: Facts, device: Capabilities) -> list[Tiles]:
    """Empty where a reduction's schedule is better: with one row, memory is the only limit."""
    if not (kernel.attention or kernel.factors):
        return []
    flat = products.in_coordinates(kernel)
    extents = {axis.name: range_of(axis.size, sizes).high for axis in flat.axes}
    if not kernel.attention:
        sides = [extents[name] for name in ("row", "column", "depth")]
        if min(sides[:2]) <= 1 or max(sides) > _LONGEST_SIDE:
            return []
    model = (_Attention if kernel.attention else _Product)(flat, device, extents)
    return sorted(_legal(model.options(), kernel, device), key=model.cost)


def _legal(options: Iterable[Tiles], kernel: Kernel, device: Capabilities) -> Iterator[Tiles]:
    for tiles in options:
        with contextlib.suppress(IllegalSchedule):
            tiles.check(kernel, device)
            yield tiles


class _Model:
    def __init__(self, flat: Kernel, device: Capabilities, extents: dict[str, int]) -> None:
        cooperative = unit_for(flat, device, True)
        self.kernel, self.device, self.extents = flat, device, extents
        self.unit, self.cooperative = cooperative or Unit(), bool(cooperative)


class _Product(_Model):
    def options(self) -> Iterator[Tiles]:
        unit = self.unit
        fewest = max(self.device.subgroup_size // unit.team, 1)
        heights, widths = (
            [side for side in _SIDES if side <= max(power_above(self.extents[name]), 16 * fewest)]
            for name in ("row", "column")
        )
        # For each team, and in flight for each thread. More threads hide a window's arithmetic.
        most_fragments, most_quads = (8, 8) if self._divisions else (16, 12)
        most_fragments = most_fragments if self.cooperative else 4
        for rows, columns, teams in itertools.product(heights, widths, _TEAMS):
            threads = teams * unit.team
            if threads > _MOST_THREADS or rows * columns > most_fragments * teams * unit.m * unit.n:
                continue
            # The squarer a team's share, the fewer fragments it loads.
            down = min(_TEAMS[: teams.bit_length()], key=lambda n: rows / n + columns * n / teams)
            for depth in (2 * unit.k, 4 * unit.k):
                if (rows + columns) * depth <= most_quads * unit.lanes * threads:
                    for part in self._parts(depth):
                        yield Tiles(
                            rows, columns, depth, down, teams // down, self.cooperative, part
                        )

    @functools.cached_property
    def _results(self) -> int:
        return math.prod(self.extents[name] for name in ("batch", "row", "column"))

    def _parts(self, step: int) -> list[int | None]:
        depth = self.extents["depth"]
        lengths = {ceil_div(depth, count * step) * step for count in _PARTS}
        thin = self._results < self.device.processors * 4 * 128 * 128
        return [None, *sorted(n for n in lengths if thin and 128 <= n < depth)]

    @functools.cached_property
    def _divisions(self) -> int:
        """In each step, to find an element of a convolution's window."""
        indices = (v.index for v in self.kernel.values if isinstance(v, Load))
        calls = {atom for index in indices for atom in index.atoms() if isinstance(atom, Call)}
        return sum("depth" in call.left.names() for call in calls)

    def cost(self, tiles: Tiles) -> float:
        """In cycles of one processor, with rates that were fitted on an H100."""
        unit, rows, columns, extents = self.unit, tiles.rows, tiles.columns, self.extents
        processors, threads = self.device.processors, tiles.down * tiles.across * unit.team
        parts = ceil_div(extents["depth"], tiles.part) if tiles.part else 1
        steps = ceil_div(tiles.part or extents["depth"], tiles.depth)
        groups = ceil_div(extents["row"], rows) * ceil_div(extents["column"], columns)
        groups = ceil_div(groups * extents["batch"] * parts, processors)

        staged = (rows + columns) * tiles.depth // unit.lanes  # quads
        loaded = (rows * tiles.across + columns * tiles.down) * tiles.depth // unit.lanes
        busy = rows * columns * tiles.depth / (1200 if self.cooperative else 105)
        busy += staged * (0.4 + 0.02 * self._divisions) + loaded * 0.03 + 60
        # A step waits for its loads, unless other groups fill the gap.
        alone = 1000 + busy * max(128 / threads, 1) * 0.6 + staged / threads * self._divisions * 15

        def wave(count: int) -> float:
            ending = max(count, 256 / threads) * rows * columns / 4 + 800
            return steps * max(count * busy, alone) + ending if count else 0

        registers = (rows * columns + 4 * staged) // threads + (60 if self.cooperative else 120)
        together = min(max(_REGISTERS // (registers * threads), 1), 8)
        merging = 5000 + parts * self._results / processors * 0.6 if tiles.part else 0
        return groups // together * wave(together) + wave(groups % together) + merging


class _Attention(_Model):
    def options(self) -> Iterator[Tiles]:
        unit = self.unit
        for height, teams, width in itertools.product((1, 2), _TEAMS[:4], (1, 2, 4, 8)):
            if teams * unit.team <= _MOST_THREADS:
                yield Tiles(height * teams * unit.m, width * unit.n, 0, teams, 1, self.cooperative)

    def cost(self, tiles: Tiles) -> float:
        """The scores that it computes, padding included, at a price for leaving the best shape."""
        unit, attention = self.unit, self.kernel.attention
        assert attention is not None
        sides = self.extents["query"], self.extents["key"]
        rows, columns = sides[::-1] if attention.part == "keys" else sides
        scores = ceil_div(rows, tiles.rows) * ceil_div(columns, tiles.columns)
        # Registers limit it. With large heads, more threads share the loads that are in flight.
        teams = 4 if sum(head_sizes(self.kernel, unit)) <= 128 else 8
        ratios = (
            tiles.rows / (tiles.down * unit.m),
            tiles.down / teams,
            tiles.columns / (unit.n * (4 if self.cooperative else 1)),
        )
        distance = sum(abs(math.log2(ratio)) * (2 if ratio > 1 else 1) for ratio in ratios)
        return float(scores * tiles.rows * tiles.columns * 1.2**distance)
