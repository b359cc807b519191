"""Prints the loads that run along r, in a kernel whose lanes run along x."""

from slang_inductor.codegen.body import BodyPrinter, Place
from slang_inductor.codegen.expressions import element_type
from slang_inductor.codegen.grid import GridPrinter
from slang_inductor.ir import Index, Load

# Vulkan promises 16 KiB of shared memory in all.
_LARGEST_TILE = 16384


def fetch(body: BodyPrinter, grid: GridPrinter, place: Place, at: int, load: Load) -> None:
    """Loads each lane's steps at once, and leaves them at hand."""
    out, tiling, schedule = body.out, body.tiling, body.tiling.schedule
    name, packet = f"{body.name(at)}_t", f"Packet<{element_type(load.dtype)}, {place.steps}>"
    own = name + (place.at_lane or "[0]")
    read = f"{own} = args.{load.buffer}.loadWide<{place.steps}>({{}});"
    out.line(f"{packet} {name}[{schedule.lanes}];")
    place.names[at] = f"{own}[step]"

    packet_bytes = max(place.steps * load.dtype.itemsize, 4)
    fits = schedule.threads * schedule.lanes * packet_bytes <= _LARGEST_TILE
    # Tiles of different types would each have their own memory.
    first = next(a for a in body.kernel.values if isinstance(a, Load) and tiling.is_transposed(a))
    if not (schedule.staged and fits and load.dtype is first.dtype):
        start = Place(place.lanes, place.names, position=grid.position(step=False))
        start.guard = place.guard
        with body.step_loop(start), body.lane_loop(start):
            out.line(read.format(body.index(load.index, place.names, place.lanes)))
        return

    # Here neighbouring threads follow r, and each lane takes the next rows of the group's tile.
    row = Index.of("xGroup" if tiling.x_groups.constant != 1 else 0) * schedule.x_per_group
    row += Index.of("lane" if place.at_lane else 0) * schedule.x_threads
    trip = Index.of("trip" if grid.loops or tiling.spread else 0)
    along = grid.integer
    with body.lane_loop(Place(place.lanes, {})), out.block("" if not place.at_lane else None):
        out.line(f"let x = {grid.text(row)} + {along}(thread / {schedule.r_threads});")
        start_of_trip = grid.text(trip * schedule.r_per_trip)
        out.line(
            f"let r = {start_of_trip} + {along}(thread % {schedule.r_threads} * {place.steps});"
        )
        inside = f"x < {grid.text(tiling.x_size)} && r < {grid.text(tiling.r_size)}"
        out.line(read.format(f"{body.index(load.index, place.names)}, {inside}"))
    shape = f"{schedule.lanes}, {schedule.x_threads}, {schedule.r_threads}"
    out.line(f"turnAcross<{packet}, {shape}>({name}, thread);")
