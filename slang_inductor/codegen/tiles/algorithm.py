"""What the code generator asks of each kind of `ir.Algorithm`."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping
from typing import ClassVar

from slang_inductor.codegen.passes.scratch import Piece, Split
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.tiles.schedule import QUAD, Tiles, Unit, unit_for
from slang_inductor.description import Description
from slang_inductor.ir import DType, Facts, Field, Index, Kernel, dtype_of

TEAMS = (1, 2, 4, 8, 16)
_SLAB = 32  # columns, in tiles/sums.slang

Extents = Mapping[str, int]
"""The largest size of each coordinate."""


class TiledAlgorithm(abc.ABC):
    """One kernel's algorithm on one device."""

    typed_by: ClassVar[str]
    """The role of an operand that has the dtype in which it multiplies."""

    joins = False
    """Whether its teams can be joined."""

    def __init__(self, kernel: Kernel, device: Description) -> None:
        assert kernel.algorithm is not None
        self.kernel, self.node, self.device = kernel, kernel.algorithm, device
        self.dtype = dtype_of(kernel.values[self.node[self.typed_by]])
        best = unit_for(self.dtype, device, cooperative=True)
        self.best_unit, self.cooperative = best or Unit(), best is not None
        self.costs = device.heuristics.tiles
        self.results = {
            value.position: at
            for at, value in enumerate(kernel.values)
            if isinstance(value, Field) and kernel.values[value.state] is self.node
        }
        """The values that the kernel takes from the algorithm, by their place among its results."""

    @abc.abstractmethod
    def in_coordinates(self) -> Kernel:
        """The kernel over the few axes that its Slang knows, such as a batch, rows and columns."""

    @abc.abstractmethod
    def options(self, extents: Extents) -> Iterator[Tiles]:
        """The tiles that are worth ranking. With none, an ordinary schedule is better."""

    @abc.abstractmethod
    def cost(self, tiles: Tiles, extents: Extents) -> float: ...

    @abc.abstractmethod
    def registers(self, tiles: Tiles) -> int:
        """An estimate of what each thread needs."""

    @abc.abstractmethod
    def print(self, tiles: Tiles, sizes: Facts, misaligned: frozenset[str]) -> tuple[Shader, Index]:
        """Takes the kernel to be in its coordinates. Returns the shader, and its groups."""

    @abc.abstractmethod
    def _check_own_rules(self, tiles: Tiles) -> None: ...

    @abc.abstractmethod
    def _working_quads(self, tiles: Tiles, unit: Unit) -> int:
        """The most shared memory that it uses before it stores its results."""

    @property
    def shared_limit(self) -> int:
        """One that knows how many of its groups fit a processor may take `tile_bytes`."""
        return self.device.shared_bytes

    def resident(self, tiles: Tiles) -> int | None:
        """How many groups the compiler must leave room for on a processor."""
        return None

    def split(self, tiles: Tiles) -> Split:
        return Split([Piece(self.in_coordinates())])

    def operand_dtype(self, tiles: Tiles) -> DType:
        return self.dtype

    def unit(self, tiles: Tiles) -> Unit:
        unit = unit_for(self.operand_dtype(tiles), self.device, tiles.cooperative, tiles.height)
        tiles.require(unit is not None, "the device has such cooperative matrices")
        assert unit is not None
        # A rolled loop cannot pick among sums that are in registers.
        return dataclasses.replace(unit, converts=False) if tiles.lean else unit

    def threads(self, tiles: Tiles) -> int:
        return tiles.down * tiles.across * self.unit(tiles).team

    def quads(self, tiles: Tiles) -> int:
        """The most shared memory that it uses at once, as the Slang lays it out."""
        unit = self.unit(tiles)
        storing = tiles.down * tiles.across * unit.size(unit.m, _SLAB, 4)
        return max(storing, self._working_quads(tiles, unit))

    def check(self, tiles: Tiles) -> None:
        """Raises IllegalSchedule unless these tiles can run the kernel on the device."""
        unit = self.unit(tiles)
        tiles.require(
            tiles.rows >= tiles.down * unit.m and tiles.columns >= tiles.across * unit.n,
            "a team has whole fragments",
        )
        tiles.require((tiles.depth or tiles.columns) >= unit.k, "a step is whole fragments")
        tiles.require(self.joins or not tiles.joined, "the algorithm and the device join teams")
        self._check_own_rules(tiles)
        self._check_group(tiles)

    def _check_group(self, tiles: Tiles) -> None:
        tiles.require(
            self.device.is_whole_subgroups(self.threads(tiles)),
            "a group is whole subgroups, within the device's limit",
        )
        tiles.require(self.quads(tiles) * QUAD <= self.shared_limit, "shared memory fits")
