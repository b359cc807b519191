"""From a kernel and a schedule to the dispatches that run it: rewrite first, and print last."""

from dataclasses import dataclass

from slang_inductor.codegen.passes import packets, rewrites, thin
from slang_inductor.codegen.passes.columns import split_columns
from slang_inductor.codegen.passes.flatten import flatten
from slang_inductor.codegen.passes.scratch import Piece, Scratch, Split
from slang_inductor.codegen.passes.split import chain_scans, split
from slang_inductor.codegen.printing.printer import print_shader
from slang_inductor.codegen.schedules import heuristics, shrinking
from slang_inductor.codegen.schedules import thin as thin_schedules
from slang_inductor.codegen.schedules.geometry import RowGeometry
from slang_inductor.codegen.schedules.schedule import IllegalSchedule, Schedule, adds_apart
from slang_inductor.codegen.shader import Shader
from slang_inductor.codegen.sorting import schedule as sorting
from slang_inductor.codegen.sorting.printer import SortPrinter
from slang_inductor.codegen.sorting.schedule import SortBounds, Sorting
from slang_inductor.codegen.sorting.steps import SortPlan
from slang_inductor.codegen.tiles import choice
from slang_inductor.codegen.tiles.schedule import Tiles
from slang_inductor.description import Description
from slang_inductor.errors import UnsupportedError
from slang_inductor.ir import Facts, Index, Kernel, as_reduction, range_of, verified

AnySchedule = Schedule | Tiles | Sorting


@dataclass(frozen=True)
class Dispatch:
    """One grid of groups."""

    shader: Shader
    kernel: Kernel
    groups: Index


@dataclass(frozen=True)
class ScheduledKernel:
    """A kernel under one schedule. It takes several dispatches if that splits it."""

    schedule: AnySchedule
    dispatches: tuple[Dispatch, ...]
    scratch: tuple[Scratch, ...] = ()

    @property
    def shaders(self) -> list[Shader]:
        return [dispatch.shader for dispatch in self.dispatches]


def choose(kernel: Kernel, sizes: Facts, device: Description) -> AnySchedule:
    if sorting.is_sort(kernel):
        return sorting.ranked(kernel, sizes, device)[0]
    few = thin.find(as_reduction(kernel))
    if few and thin_schedules.suits(few.row_count, few.is_packed, device):
        return thin_schedules.choose(few, sizes, device)
    tiles = choice.ranked(kernel, sizes, device)
    return tiles[0] if tiles else heuristics.choose(as_reduction(kernel), sizes, device)


def check(schedule: AnySchedule, kernel: Kernel, device: Description) -> None:
    """Raises IllegalSchedule unless the schedule can run the kernel on the device."""
    if isinstance(schedule, Tiles):
        choice.algorithm_of(kernel, device).check(schedule)
    else:
        schedule.check(as_reduction(kernel), device)
        if isinstance(schedule, Schedule) and schedule.outputs:
            _thin(as_reduction(kernel), schedule)


def _thin(kernel: Kernel, schedule: Schedule) -> thin.Thin:
    few = thin.find(kernel)
    if few is None or not few.allows(schedule.outputs):
        raise IllegalSchedule(f"{kernel.name} has no products of few rows for {schedule!r}")
    return few


def smaller(
    schedule: AnySchedule, kernel: Kernel, sizes: Facts, device: Description
) -> AnySchedule | None:
    """The next best that takes fewer registers, if there is one."""
    if isinstance(schedule, Sorting):
        return sorting.smaller(schedule, kernel, sizes, device)
    if isinstance(schedule, Tiles):
        return choice.smaller(schedule, kernel, sizes, device)
    return shrinking.with_fewer_registers(schedule, as_reduction(kernel), device)


def generate(
    kernel: Kernel,
    sizes: Facts,
    device: Description,
    misaligned: frozenset[str] = frozenset(),
    schedule: AnySchedule | None = None,
    batch: int = 0,
) -> ScheduledKernel:
    """The result is right for all sizes that `sizes` allows. Heuristics supply the schedule.

    One that takes more shared memory than the device has gives way to one with fewer threads.
    """
    schedule = schedule or choose(kernel, sizes, device)
    check(schedule, kernel, device)
    if isinstance(schedule, Sorting):
        return _generate_sort(kernel, sizes, device, schedule)
    scheduled = _generate(kernel, sizes, device, misaligned, schedule, batch)
    needed = max(shader.shared_bytes for shader in scheduled.shaders)
    if isinstance(schedule, Tiles) or needed <= device.shared_bytes:  # Tiles check their own.
        return scheduled
    if fewer := shrinking.with_fewer_threads(schedule, as_reduction(kernel), device):
        return generate(kernel, sizes, device, misaligned, fewer, batch)
    raise UnsupportedError(
        f"Kernel {kernel.name} needs {needed:,} bytes of shared memory, and {device.name} allows "
        f"{device.shared_bytes:,}. Compile fewer reductions of one tensor together."
    )


def _generate_sort(
    kernel: Kernel, sizes: Facts, device: Description, schedule: Sorting
) -> ScheduledKernel:
    schedule.check_sizes(bounds := SortBounds.of(kernel, sizes), device)
    plan, dispatches = SortPlan(kernel, schedule, bounds), []
    for piece, own in plan.steps:
        if own:
            shader, groups = SortPrinter(verified(piece), own, bounds, sizes, device).print()
            dispatches.append(Dispatch(shader, piece, groups))
        else:
            rows = heuristics.choose(piece, sizes, device, may_split=False)
            dispatches += generate(piece, sizes, device, schedule=rows).dispatches
    return ScheduledKernel(schedule, tuple(dispatches), tuple(plan.scratch))


def _generate(
    kernel: Kernel,
    sizes: Facts,
    device: Description,
    misaligned: frozenset[str],
    schedule: Schedule | Tiles,
    batch: int,
) -> ScheduledKernel:
    def in_rows(piece: Kernel, rows: Schedule) -> RowGeometry:
        walks = device.serial and rows.lanes_along == "x" and adds_apart(piece, "x")
        spread = rows.chained or not (kernel.reduced or walks)
        return RowGeometry(piece, sizes, device, misaligned, rows, spread, batch)

    if isinstance(schedule, Tiles):
        pieces = choice.algorithm_of(kernel, device).split(schedule)
    else:
        flat = _flattened(as_reduction(kernel), sizes, device, schedule)
        if flat.column_sums:
            pieces = split_columns(flat, in_rows(flat, schedule).x_groups)
        elif schedule.chained:
            pieces = chain_scans(flat, schedule)
        else:
            pieces = split(flat, schedule) if schedule.part else Split([Piece(flat)])

    dispatches: list[Dispatch] = []
    for piece, is_helper in pieces.pieces:
        verified(piece)
        if is_helper:
            own = heuristics.choose(piece, sizes, device, may_split=False)
            dispatches += generate(piece, sizes, device, misaligned, own).dispatches
        elif isinstance(schedule, Tiles):
            piece = _with_quick_functions(piece)
            shader, groups = choice.algorithm_of(piece, device).print(schedule, sizes, misaligned)
            dispatches.append(Dispatch(shader, piece, groups))
        else:
            piece = _for_plain_loops(piece) if device.serial else piece
            geometry = in_rows(piece, schedule)
            if schedule.outputs:
                geometry = in_rows(_in_packets(geometry), schedule)
            dispatches.append(Dispatch(print_shader(geometry), piece, geometry.groups))
    return ScheduledKernel(schedule, tuple(dispatches), tuple(pieces.scratch))


def _flattened(kernel: Kernel, sizes: Facts, device: Description, schedule: Schedule) -> Kernel:
    """The kernel over the schedule's x and r, in the form that suits the length of its rows."""
    if schedule.outputs:
        kernel = _thin(kernel, schedule).rewritten(schedule.outputs)
    narrowed = rewrites.narrow_positions(rewrites.spell_out_negations(kernel), sizes)
    flat = flatten(narrowed, {"x": schedule.x_axes}, {"r": schedule.r_axes})
    row_is_at_hand = (
        device.serial or range_of(flat.row_size, sizes).high <= schedule.r_per_iteration
    )
    if row_is_at_hand and schedule.part is None:
        return _with_quick_functions(rewrites.variance_in_two_passes(flat))
    return _with_quick_functions(rewrites.softmax_in_one_pass(flat))


def _for_plain_loops(piece: Kernel) -> Kernel:
    """A part of a row stays in the cache, and states of several numbers vectorise badly."""
    twice = rewrites.softmax_in_two_passes(rewrites.variance_in_two_passes(piece))
    return rewrites.copy_halves_as_bits(twice)


def _in_packets(geometry: RowGeometry) -> Kernel:
    kernel = geometry.kernel
    if geometry.schedule.lanes_along == "r" and not (geometry.peel or geometry.short_ends):
        kernel = packets.gathered(kernel, geometry.lanes, geometry.misaligned)
    return packets.with_fields_as_floats(kernel)


def _with_quick_functions(kernel: Kernel) -> Kernel:
    return rewrites.round_once(rewrites.relax_before_rounding(kernel))
