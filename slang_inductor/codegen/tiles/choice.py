"""Finds a kernel's algorithm, and ranks its tiles. The tuner tries the first few."""

import contextlib

from slang_inductor.codegen.schedules.schedule import IllegalSchedule
from slang_inductor.codegen.tiles.algorithm import TiledAlgorithm
from slang_inductor.codegen.tiles.attention import Attention
from slang_inductor.codegen.tiles.decoding import Decoding
from slang_inductor.codegen.tiles.layers import Layers
from slang_inductor.codegen.tiles.product import Product
from slang_inductor.codegen.tiles.schedule import Tiles
from slang_inductor.description import Description
from slang_inductor.ir import Facts, Kernel, range_of

_ALGORITHMS: dict[str, type[TiledAlgorithm]] = {
    "product": Product,
    "attention": Attention,
    "decoding": Decoding,
    "layers": Layers,
}
_CLEARLY_FEWER = 4


def algorithm_of(kernel: Kernel, device: Description) -> TiledAlgorithm:
    if kernel.algorithm is None or kernel.algorithm.name not in _ALGORITHMS:
        raise IllegalSchedule(f"{kernel.name} has no algorithm that runs in tiles")
    return _ALGORITHMS[kernel.algorithm.name](kernel, device)


def ranked(kernel: Kernel, sizes: Facts, device: Description) -> list[Tiles]:
    """The legal ones, from the lowest estimate of their time. Lean ones must also be expected to
    fit in registers, or to come nearest.
    """
    if kernel.algorithm is None:
        return []
    algorithm, legal = algorithm_of(kernel, device), []
    extents = {a.name: range_of(a.size, sizes).high for a in algorithm.in_coordinates().axes}
    for tiles in algorithm.options(extents):
        with contextlib.suppress(IllegalSchedule):
            algorithm.check(tiles)
            legal.append(tiles)
    if legal and algorithm.costs.lean:
        excess = {
            tiles: algorithm.registers(tiles) - device.registers_among(algorithm.threads(tiles))
            for tiles in legal
        }
        allowed = max(min(excess.values()), 0)
        legal = [tiles for tiles in legal if excess[tiles] <= allowed]
    return sorted(legal, key=lambda tiles: algorithm.cost(tiles, extents))


def smaller(start: Tiles, kernel: Kernel, sizes: Facts, device: Description) -> Tiles | None:
    """The best of those that take clearly fewer registers."""
    registers = algorithm_of(kernel, device).registers
    most = registers(start) - _CLEARLY_FEWER
    return next((each for each in ranked(kernel, sizes, device) if registers(each) <= most), None)
