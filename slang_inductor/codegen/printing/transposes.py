"""Prints the loads that run along r, in a kernel whose lanes run along x."""

from slang_inductor.codegen.printing.body import BodyPrinter, Cursor
from slang_inductor.codegen.printing.expressions import element_type
from slang_inductor.codegen.printing.grid import GridPrinter
from slang_inductor.ir import Index, Load


def fetch(body: BodyPrinter, grid: GridPrinter, cursor: Cursor, at: int, load: Load) -> None:
    """Loads each lane's steps at once, and leaves them at hand."""
    out, geometry, schedule = body.out, body.geometry, body.geometry.schedule
    name, packet = f"{body.name(at)}_t", f"Packet<{element_type(load.dtype)}, {cursor.steps}>"
    own = name + (cursor.at_lane or "[0]")
    read = f"{own} = args.{load.buffer}.loadWide<{cursor.steps}>({{}});"
    out.line(f"{packet} {name}[{schedule.lanes}];")
    cursor.names[at] = f"{own}[step]"

    packet_bytes = max(cursor.steps * load.dtype.itemsize, 4)
    tile_bytes = schedule.threads * schedule.lanes * packet_bytes
    fits = tile_bytes <= 2 * geometry.exchange_bytes
    # Tiles of different types would each have their own memory.
    first = next(a for a in body.kernel.values if isinstance(a, Load) and geometry.is_transposed(a))
    if not (schedule.staged and fits and load.dtype is first.dtype):
        start = Cursor(cursor.lanes, cursor.names, position=grid.position(step=False))
        start.guard = cursor.guard
        with body.step_loop(start), body.lane_loop(start):
            out.line(read.format(body.index(load.index, cursor.names, cursor.lanes)))
        return

    # Here neighbouring threads follow r, and each lane takes the next rows of the group's tile.
    row = Index.of("xGroup" if geometry.x_groups.constant != 1 else 0) * schedule.x_per_group
    row += Index.of("lane" if cursor.at_lane else 0) * schedule.x_threads
    iteration = Index.of("iteration" if grid.loops or geometry.spread else 0)
    along = grid.integer
    with body.lane_loop(Cursor(cursor.lanes, {})), out.block("" if not cursor.at_lane else None):
        out.line(f"let x = {grid.text(row)} + {along}(thread / {schedule.r_threads});")
        first_r = grid.text(iteration * schedule.r_per_iteration)
        out.line(f"let r = {first_r} + {along}(thread % {schedule.r_threads} * {cursor.steps});")
        inside = f"x < {grid.text(geometry.x_size)} && r < {grid.text(geometry.r_size)}"
        out.line(read.format(f"{body.index(load.index, cursor.names)}, {inside}"))
    shape = f"{schedule.lanes}, {schedule.x_threads}, {schedule.r_threads}"
    out.modules.add("group")
    out.shared[packet] = tile_bytes
    out.line(f"turnAcross<{packet}, {shape}>({name}, thread);")
