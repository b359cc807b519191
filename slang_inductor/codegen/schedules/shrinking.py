"""The next schedule to try where one takes more registers, or shared memory, than there are."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from slang_inductor.codegen.counts import ceil_div, power_below
from slang_inductor.codegen.schedules.schedule import IllegalSchedule, Schedule
from slang_inductor.description import Description
from slang_inductor.ir import Kernel


def with_fewer_registers(start: Schedule, kernel: Kernel, device: Description) -> Schedule | None:
    return _first_legal(start, _lighter_threads(start, kernel, device), kernel, device)


def with_fewer_threads(start: Schedule, kernel: Kernel, device: Description) -> Schedule | None:
    """Shared memory has a place for each thread, or for each subgroup."""
    changes = {"x_threads": start.x_threads // 2}, {"r_threads": power_below(start.r_threads - 1)}
    return _first_legal(start, changes, kernel, device)


def _lighter_threads(
    start: Schedule, kernel: Kernel, device: Description
) -> Iterator[dict[str, Any]]:
    yield {"prefetches": False}
    if start.outputs > 1 and start.outputs % 2 == 0:
        yield {"outputs": start.outputs // 2}
    if kernel.reduced and start.lanes_along == "r" and start.steps > 1:
        # Twice the threads still hold the row, unless each then gets fewer registers.
        x_threads = max(start.x_threads // 2, 1)
        threads = 2 * start.r_threads * x_threads
        if device.registers_among(threads) == device.registers_among(start.threads):
            steps = ceil_div(start.steps, 2)
            yield {"x_threads": x_threads, "r_threads": 2 * start.r_threads, "steps": steps}
    if not kernel.column_sums:  # A thread keeps those for the whole row, whatever its steps.
        if device.registers_among(start.threads) < device.thread_registers // 2:
            yield {"r_threads": start.r_threads // 2}  # So large a group rations its registers.
        yield {"steps": start.steps // 2}
        yield {"lanes": start.lanes // 2}


def _first_legal(
    start: Schedule, changes: Iterable[dict[str, Any]], kernel: Kernel, device: Description
) -> Schedule | None:
    for change in changes:
        with contextlib.suppress(IllegalSchedule):
            schedule = dataclasses.replace(start, **change)
            schedule.check(kernel, device)
            if schedule != start:
                return schedule
    return None
