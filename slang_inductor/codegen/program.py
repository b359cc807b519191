"""From a kernel and a schedule to the dispatches that run it."""

from dataclasses import dataclass

from slang_inductor.codegen import heuristics, rewrites
from slang_inductor.codegen.capabilities import Capabilities
from slang_inductor.codegen.columns import split_columns
from slang_inductor.codegen.flatten import flatten
from slang_inductor.codegen.printer import print_shader
from slang_inductor.codegen.schedule import Schedule
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.split import Scratch, Split, chain_scans, is_auxiliary, split
from slang_inductor.codegen.tiles import choice, products
from slang_inductor.codegen.tiles.printer import print_tiled
from slang_inductor.codegen.tiles.schedule import Tiles
from slang_inductor.codegen.tiling import Tiling
from slang_inductor.ir import Facts, Index, Kernel, range_of

AnySchedule = Schedule | Tiles


@dataclass(frozen=True)
class Dispatch:
    """One grid of groups.

    The shader's arguments take 8 bytes each: the addresses of `kernel.buffers`; that of a status
    word if the kernel has checks; `kernel.sizes`; and the bits of `kernel.scalars`.
    """

    shader: Shader
    kernel: Kernel
    groups: Index
    batch: int = 0
    """If set, the arguments are each launch's first group, and then each launch's arguments."""


@dataclass(frozen=True)
class Program:
    schedule: AnySchedule
    dispatches: tuple[Dispatch, ...]
    scratch: tuple[Scratch, ...] = ()

    @property
    def shaders(self) -> list[Shader]:
        return [dispatch.shader for dispatch in self.dispatches]


def choose(kernel: Kernel, sizes: Facts, device: Capabilities) -> AnySchedule:
    tiles = choice.ranked(kernel, sizes, device)
    return tiles[0] if tiles else heuristics.choose(kernel, sizes, device)


def generate(
    kernel: Kernel,
    sizes: Facts,
    device: Capabilities,
    misaligned: frozenset[str] = frozenset(),
    schedule: AnySchedule | None = None,
    batch: int = 0,
) -> Program:
    """The result is right for all sizes that `sizes` allows. Heuristics supply the schedule."""
    schedule = schedule or choose(kernel, sizes, device)
    schedule.check(kernel, device)
    if isinstance(schedule, Tiles):
        return _in_tiles(kernel, sizes, device, misaligned, schedule)
    narrowed = rewrites.narrow_positions(rewrites.spell_out_negations(kernel), sizes)
    flat = flatten(narrowed, {"x": schedule.x_axes}, {"r": schedule.r_axes})
    at_hand = device.serial or range_of(flat.row_size, sizes).high <= schedule.r_per_trip
    if at_hand and schedule.part is None:
        flat = rewrites.variance_in_two_passes(flat)
    else:
        flat = rewrites.softmax_in_one_pass(flat)
    flat = rewrites.round_once(rewrites.relax_before_rounding(flat))

    def tile(piece: Kernel) -> Tiling:
        spread = schedule.chained or not kernel.reduced
        return Tiling(piece, schedule, sizes, device, misaligned, spread, batch)

    if flat.column_sums:
        pieces = split_columns(flat, tile(flat).x_groups)
    elif schedule.chained:
        pieces = chain_scans(flat, schedule)
    else:
        pieces = Split([flat]) if schedule.part is None else split(flat, schedule)
    dispatches: list[Dispatch] = []
    for piece in pieces.kernels:
        if is_auxiliary(piece):
            dispatches += _unsplit(piece, sizes, device, misaligned)
        else:
            tiling = tile(piece)
            dispatches.append(Dispatch(print_shader(tiling), piece, tiling.groups, batch))
    return Program(schedule, tuple(dispatches), tuple(pieces.scratch))


def _in_tiles(
    kernel: Kernel, sizes: Facts, device: Capabilities, misaligned: frozenset[str], tiles: Tiles
) -> Program:
    flat = products.in_coordinates(kernel)
    pieces = products.split(flat, tiles.part) if tiles.part else Split([flat])
    tiled, *merging = pieces.kernels
    tiled = rewrites.round_once(rewrites.relax_before_rounding(tiled))
    shader, groups = print_tiled(tiled, tiles, sizes, device, misaligned)
    dispatches = [Dispatch(shader, tiled, groups)]
    for piece in merging:
        dispatches += _unsplit(piece, sizes, device, misaligned)
    return Program(tiles, tuple(dispatches), tuple(pieces.scratch))


def _unsplit(
    kernel: Kernel, sizes: Facts, device: Capabilities, misaligned: frozenset[str]
) -> tuple[Dispatch, ...]:
    schedule = heuristics.choose(kernel, sizes, device, may_split=False)
    return generate(kernel, sizes, device, misaligned, schedule).dispatches
