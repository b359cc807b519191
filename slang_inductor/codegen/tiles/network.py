"""What a chain of narrow layers takes of a device: its shared memory, registers and tiles.

Lowering asks before there is a kernel, to choose between a chain and separate products.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from slang_inductor.codegen.counts import ceil_div
from slang_inductor.codegen.tiles.algorithm import TEAMS
from slang_inductor.codegen.tiles.schedule import QUAD, Tiles, Unit, unit_for
from slang_inductor.description import Description
from slang_inductor.ir import DType

WIDEST = 128
STRETCH = 128
"""A group's rows are a multiple of this, whatever its tiles. So all tiles give it the same rows."""

# A thread's registers beside its sums and operands. AMD's and Intel's compilers take more.
_SPARE, _LEAN_SPARE = 24, 56
_MOST_TOGETHER = 4
_RESERVED_BYTES = 1024  # for each group
_BUSY_THREADS = 256
_QUADS_IN_A_CYCLE = 8
_FUNCTION = 0.1  # cycles of a processor
# How often separate kernels move each activation: about 3 and 10 times, less a margin.
_INFERENCE_PASSES, _TRAINING_PASSES = 2, 7


class Memory(NamedTuple):
    """Places in shared memory, as `IPlan` and `Layer` name them in layers.slang."""

    weights: list[int]
    inputs: int
    input_length: int
    gradients: int
    gradient_length: int
    plane: int
    biases: list[int]
    ones: int
    ramp: int
    scratch: int
    end: int


@dataclass(frozen=True)
class Network:
    """Of its tiles, `rows` are a group's rows in one iteration, which `down` teams share."""

    device: Description
    dtype: DType
    widths: tuple[int, ...]
    """Of its input, and of each layer's result."""
    is_backward: bool
    is_exact: bool
    """Whether products of float32 must have all of its precision."""

    @property
    def shared_limit(self) -> int:
        return self.device.tile_bytes or self.device.shared_bytes

    def unit(self, tiles: Tiles) -> Unit:
        unit = unit_for(self.operand_dtype(tiles), self.device, tiles.cooperative, tiles.height)
        assert unit is not None
        return unit

    def operand_dtype(self, tiles: Tiles) -> DType:
        return DType.BFLOAT16 if self.pieces(tiles) > 1 else self.dtype

    def pieces(self, tiles: Tiles) -> int:
        """Matrix units take a float32 as several bfloat16."""
        is_cut = tiles.cooperative and self.dtype is DType.FLOAT32
        return (3 if self.is_exact else 2) if is_cut else 1

    def padded(self, unit: Unit) -> list[int]:
        return [*map(unit.padded, self.widths)]

    def memory(self, tiles: Tiles) -> Memory:
        unit = self.unit(tiles)
        widths, end = self.padded(unit), 0

        def take(quads: int) -> int:
            nonlocal end
            end += quads
            return end - quads

        weights = [take(unit.size(out, into)) for into, out in itertools.pairwise(widths)]
        input_length = widths[0] if unit.converts and not self.is_backward else max(widths[:-1])
        inputs = take(unit.size(tiles.rows, input_length))
        gradients = take(unit.size(tiles.rows, max(widths[1:])) if self.is_backward else 0)
        rows = inputs, input_length, gradients, max(widths[1:])
        plane = take(end * (self.pieces(tiles) - 1))
        biases = [take(width // 4) for width in widths[1:]]
        constants = take(unit.size(unit.k, unit.n)), take(max(unit.m, unit.n) // 4)
        scratch = take(tiles.down * unit.size(unit.m, unit.n, 4))
        return Memory(weights, *rows, plane, biases, *constants, scratch, end)

    def shares(self, tiles: Tiles) -> list[tuple[int, int, int]]:
        """For each layer: how many teams stand along its gradient's outputs, and how many fragments
        a team has down and across. One more across holds the bias's.
        """
        unit = self.unit(tiles)

        def options(into: int, out: int) -> Iterator[tuple[int, int, int]]:
            for down in TEAMS[: tiles.down.bit_length()]:
                across = ceil_div(into // unit.n, tiles.down // down)
                yield down, ceil_div(out // unit.m, down), across

        return [
            min(options(*layer), key=lambda share: (share[1] * (share[2] + 1), sum(share[1:])))
            for layer in itertools.pairwise(self.padded(unit))
        ]

    def registers(self, tiles: Tiles) -> int:
        unit = self.unit(tiles)
        first, *hidden, _ = widths = self.padded(unit)
        # The next input waits in its own dtype, and so do a backward's sums.
        waiting, working, kept = first, max(widths[1:]), 0
        if self.is_backward:
            waiting, working = first + sum(hidden), max(widths)
            kept = sum(down * (across + 1) for _, down, across in self.shares(tiles))
        elif unit.converts:
            working = max(map(sum, itertools.pairwise(widths[1:])))
        columns = waiting * self.dtype.itemsize // 4 + working
        sums = (columns // unit.n + kept) * unit.sum_registers
        operands = self.pieces(tiles) * unit.m * unit.k // unit.team
        spare = _LEAN_SPARE if self.device.heuristics.tiles.lean else _SPARE
        return sums + (operands if tiles.cooperative else 2 * unit.operand_registers) + spare

    def together(self, tiles: Tiles) -> int:
        """How many groups fit on a processor at once. It is zero if the tiles are too large."""
        device, threads = self.device, tiles.down * self.unit(tiles).team
        registers, shared = self.registers(tiles), QUAD * self.memory(tiles).end
        if registers > device.thread_registers or shared > self.shared_limit:
            return 0
        count = min(device.processor_registers // (registers * threads), _MOST_TOGETHER)
        if not device.tile_bytes:  # Then it is not known how much a processor has.
            return count
        return min(count, (device.tile_bytes + _RESERVED_BYTES) // (shared + _RESERVED_BYTES))

    def options(self) -> list[Tiles]:
        """Plain teams are no match for matrix units, even where those would spill."""
        fitting = [*self._fitting()]
        return [each for each in fitting if each.cooperative] or fitting

    def _fitting(self) -> Iterator[Tiles]:
        kinds = [(True, 4), (False, 4), (False, 2), (False, 1)]
        for (cooperative, height), teams in itertools.product(kinds, TEAMS):
            dtype = self.operand_dtype(Tiles(1, 1, cooperative=cooperative))
            unit = unit_for(dtype, self.device, cooperative, height)
            if unit and unit.k <= teams * unit.m <= STRETCH:
                tiles = Tiles(teams * unit.m, WIDEST, 0, teams, 1, cooperative, height=height)
                if self.device.is_whole_subgroups(teams * unit.team) and self.together(tiles):
                    yield tiles

    def cost(self, tiles: Tiles) -> float:
        """For one row, in cycles of one processor."""
        unit, costs = self.unit(tiles), self.device.heuristics.tiles
        pieces = self.pieces(tiles)
        fragments = [a * b / (unit.k * unit.n) for a, b in itertools.pairwise(self.padded(unit))]
        # Both count fragments, for a fragment's rows.
        products = loads = sum(fragments) * (2 if self.is_backward else 1)
        for _, down, across in self.shares(tiles) if self.is_backward else ():
            products += down * (across + 0.5) * tiles.down * unit.m / unit.k
            loads += (down + across) * tiles.down * unit.m / unit.k
        rate = costs.cooperative_rate if tiles.cooperative else costs.plain_rate
        busy = products * unit.k * unit.n * pieces * (pieces + 1) / 2 / rate
        quads = pieces * unit.k * unit.n / 8 if tiles.cooperative else 4 * unit.team
        busy += loads * quads / unit.m / _QUADS_IN_A_CYCLE
        together = self.together(tiles)
        # A group that is alone waits at each barrier, and few threads hide few waits.
        busy *= 1.1 if together == 1 and self.is_backward else 1
        threads = max(together, 1) * tiles.down * unit.team
        return busy * max(_BUSY_THREADS / threads, 1) * (1 if threads > _BUSY_THREADS else 1.05)

    def stretches(self) -> int:
        """As many as run at once, since each loads the weights, and stores a gradient for them."""
        return self.device.processors * self.together(min(self.options(), key=self.cost))

    def pays(self, functions: int = 0) -> bool:
        """Whether it beats separate products, which wait for memory. A backward counts its forward.

        For each row they evaluate so many `functions` such as `tanh`, which no memory then hides.
        """
        parts = {self, dataclasses.replace(self, is_backward=False)}
        own = sum(min(map(each.cost, each.options()), default=math.inf) for each in parts)
        divides_slowly = self.dtype is DType.FLOAT32 and "loose_division" in self.device.faults
        own += functions * _FUNCTION * (4 if divides_slowly else 1)
        passes = _TRAINING_PASSES if self.is_backward else _INFERENCE_PASSES
        moved = passes * sum(self.padded(Unit())) * self.dtype.itemsize
        return own < moved / self.device.heuristics.memory_rate
