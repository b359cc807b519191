"""From a kernel and a schedule to the dispatches that run it."""

from dataclasses import dataclass

from slang_inductor.codegen import heuristics, rewrites
from slang_inductor.codegen.capabilities import Capabilities
from slang_inductor.codegen.flatten import flatten
from slang_inductor.codegen.printer import print_shader
from slang_inductor.codegen.schedule import Schedule
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.split import Scratch, split, works_on_parts
from slang_inductor.codegen.tiling import Tiling
from slang_inductor.ir import Facts, Index, Kernel, range_of


@dataclass(frozen=True)
class Dispatch:
    """One grid of groups.

    The shader's arguments take 8 bytes each: the addresses of `kernel.buffers`; that of a status
    word if the kernel has checks; `kernel.sizes`; and the bits of `kernel.scalars`.
    """

    shader: Shader
    kernel: Kernel
    groups: Index


@dataclass(frozen=True)
class Program:
    schedule: Schedule
    dispatches: tuple[Dispatch, ...]
    scratch: tuple[Scratch, ...] = ()


def generate(
    kernel: Kernel,
    sizes: Facts,
    device: Capabilities,
    misaligned: frozenset[str] = frozenset(),
    schedule: Schedule | None = None,
) -> Program:
    """The result is right for all sizes that `sizes` allows. Heuristics supply the schedule."""
    schedule = schedule or heuristics.choose(kernel, sizes, device)
    schedule.check(kernel, device)
    flat = flatten(rewrites.narrow_positions(kernel, sizes), schedule)
    at_hand = device.serial or range_of(flat.row_size, sizes).high <= schedule.r_per_trip
    if at_hand and schedule.part is None:
        flat = rewrites.variance_in_two_passes(flat)
    else:
        flat = rewrites.softmax_in_one_pass(flat)
    flat = rewrites.relax_before_rounding(flat)

    def dispatch(piece: Kernel) -> Dispatch:
        tiling = Tiling(piece, schedule, sizes, device, misaligned, spread=not kernel.reduced)
        return Dispatch(print_shader(tiling), piece, tiling.groups)

    if schedule.part is None:
        return Program(schedule, (dispatch(flat),))
    pieces = split(flat, schedule)
    dispatches: list[Dispatch] = []
    for piece in pieces.kernels:
        if works_on_parts(piece):
            dispatches.append(dispatch(piece))
        else:
            unsplit = heuristics.choose(piece, sizes, device, may_split=False)
            dispatches += generate(piece, sizes, device, misaligned, unsplit).dispatches
    return Program(schedule, tuple(dispatches), tuple(pieces.scratch))
