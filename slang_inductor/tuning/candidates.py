"""The schedules worth trying: the heuristic's choice, changed in one or two respects."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from slang_inductor.codegen.counts import ceil_div, power_below, row_threads
from slang_inductor.codegen.generate import AnySchedule, check
from slang_inductor.codegen.schedules import thin
from slang_inductor.codegen.schedules.schedule import IllegalSchedule, Schedule
from slang_inductor.codegen.schedules.traffic import Traffic
from slang_inductor.codegen.sorting import schedule as sorting
from slang_inductor.codegen.tiles import choice
from slang_inductor.codegen.tiles.schedule import Tiles
from slang_inductor.description import Description
from slang_inductor.ir import Facts, Kernel, as_reduction

_MOST_ELEMENTS = 64  # for each thread in one iteration
_MOST_CANDIDATES = 12


def candidates(
    kernel: Kernel, sizes: Facts, device: Description, start: AnySchedule
) -> list[AnySchedule]:
    if not isinstance(start, Schedule):
        ranked = choice.ranked if isinstance(start, Tiles) else sorting.ranked
        others = [each for each in ranked(kernel, sizes, device) if each != start]
        return [*others[:_MOST_CANDIDATES]]
    kernel = as_reduction(kernel)
    traffic, found = Traffic(kernel, sizes), {start: None}
    row_size, rows = traffic.extent(start.r_axes), traffic.extent(start.x_axes)
    for changes in _changes(kernel, start, row_size, device):
        with contextlib.suppress(IllegalSchedule):
            schedule = dataclasses.replace(start, **changes)
            if schedule.part:
                iteration = schedule.r_per_iteration
                schedule = dataclasses.replace(
                    schedule, part=ceil_div(schedule.part, iteration) * iteration
                )
            check(schedule, kernel, device)
            # More than half idle is no better than the start, unless the start is.
            idle = schedule.r_per_iteration > max(2 * row_size, start.r_per_iteration)
            idle |= schedule.x_per_group > max(2 * rows, start.x_per_group)
            if schedule.lanes * schedule.steps <= _MOST_ELEMENTS and not idle:
                found[schedule] = None
    return [*[*found][1 : 1 + _MOST_CANDIDATES]]


def _changes(
    kernel: Kernel, start: Schedule, row_size: int, device: Description
) -> Iterator[dict[str, Any]]:
    x, r, lanes, steps = start.x_threads, start.r_threads, start.lanes, start.steps
    if start.outputs and start.lanes_along == "r" and not start.part:
        yield from thin.changes(start)
        return
    if kernel.reduced and start.lanes_along == "r" and start.r_per_iteration >= row_size:
        yield from _changes_that_keep_the_row(start, row_size, device)
        return
    if start.part:
        yield from ({"part": start.part * 2}, {"part": start.part // 2}, {"part": start.part // 4})
    yield from ({"steps": steps * 2}, {"steps": steps // 2})
    yield from ({"r_threads": r * 2}, {"r_threads": r // 2})
    if start.lanes_along == "x" and not kernel.reduced:
        yield {"staged": not start.staged}
    if start.lanes_along == "x":
        yield from (
            {"x_threads": x * 2, "r_threads": r // 2},
            {"x_threads": x // 2, "r_threads": r * 2},
        )
        yield from ({"x_threads": x * 4, "r_threads": r // 4}, {"x_threads": x * 2})
    yield from ({"lanes": lanes // 2}, {"lanes": lanes // 2, "steps": steps * 2})
    yield from (
        {"r_threads": r // 2, "steps": steps * 2},
        {"r_threads": r // 4},
        {"steps": steps * 4},
    )


def _changes_that_keep_the_row(
    start: Schedule, row_size: int, device: Description
) -> Iterator[dict[str, Any]]:
    def spread(steps: int, group: int, lanes: int = start.lanes) -> dict[str, Any]:
        """The fewest threads that hold the row in so many steps."""
        threads = row_threads(ceil_div(row_size, max(steps * lanes, 1)), device.subgroup_size)
        return {
            "r_threads": threads,
            "x_threads": power_below(group // threads),
            "steps": ceil_div(row_size, max(threads * lanes, 1)),
            "lanes": lanes,
        }

    group = start.threads
    if start.cluster > 1:
        for factor, cluster in itertools.product((1, 2), (start.cluster, start.cluster // 2, 1)):
            threads = start.r_threads * factor
            yield {"r_threads": threads, "cluster": cluster, "steps": ceil_div(start.steps, factor)}
        yield {"r_threads": start.r_threads // 2, "steps": start.steps * 2}
        yield {"r_threads": 4 * group, "cluster": 1, "steps": 2}
    elif start.resident:
        for share, lanes, steps in itertools.product((1, 2), (start.lanes, 4, 8), (3, 2, 1)):
            shape = spread(steps, group, lanes)
            threads = shape["r_threads"] * shape["x_threads"]
            resident = max(share * device.heuristics.resident_threads // threads, 1)
            yield {**shape, "resident": resident, "prefetches": share == 1}
    else:
        yield from (spread(steps, min(group, 128)) for steps in (1, 2, 3, 4, 6, 8))
        yield from ({"x_threads": start.x_threads * 2}, {"x_threads": start.x_threads // 2})
        yield spread(2 * start.steps, group, start.lanes // 2)
        yield {"resident": max(device.heuristics.threads_to_fill // group, 1), "prefetches": True}
        yield {"x_threads": 1, "cluster": 2}
