"""The schedules worth trying: the heuristic's choice, changed in one or two respects."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from slang_inductor.codegen.capabilities import Capabilities
from slang_inductor.codegen.schedule import IllegalSchedule, Schedule
from slang_inductor.codegen.traffic import Traffic
from slang_inductor.ir import Facts, Kernel

_MOST_ELEMENTS = 64  # for each thread in one trip
_MOST_CANDIDATES = 12


def candidates(
    kernel: Kernel, sizes: Facts, device: Capabilities, start: Schedule
) -> list[Schedule]:
    traffic, found = Traffic(kernel, sizes), {start: None}
    row_size, rows = traffic.extent(start.r_axes), traffic.extent(start.x_axes)
    for changes in _changes(kernel, start, row_size):
        with contextlib.suppress(IllegalSchedule):
            schedule = dataclasses.replace(start, **changes)
            if schedule.part:
                trip = schedule.r_per_trip
                schedule = dataclasses.replace(schedule, part=-(-schedule.part // trip) * trip)
            schedule.check(kernel, device)
            # More than half idle is no better than the start, unless the start is.
            idle = schedule.r_per_trip > max(2 * row_size, start.r_per_trip)
            idle |= schedule.x_per_group > max(2 * rows, start.x_per_group)
            if schedule.lanes * schedule.steps <= _MOST_ELEMENTS and not idle:
                found[schedule] = None
    return list(found)[1 : 1 + _MOST_CANDIDATES]


def _changes(kernel: Kernel, start: Schedule, row_size: int) -> Iterator[dict[str, Any]]:
    x, r, lanes, steps = start.x_threads, start.r_threads, start.lanes, start.steps
    if kernel.reduced and start.lanes_along == "r" and start.r_per_trip >= row_size:
        yield from _changes_that_keep_the_row(start, row_size)
        return
    if start.part:
        yield from ({"part": start.part * 2}, {"part": start.part // 2}, {"part": start.part // 4})
    yield from ({"steps": steps * 2}, {"steps": steps // 2})
    yield from ({"r_threads": r * 2}, {"r_threads": r // 2})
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


def _changes_that_keep_the_row(start: Schedule, row_size: int) -> Iterator[dict[str, Any]]:
    def spread(threads: int, group: int, lanes: int = start.lanes) -> dict[str, Any]:
        steps = -(-row_size // max(threads * lanes, 1))
        return {
            "r_threads": threads,
            "x_threads": max(group // max(threads, 1), 1),
            "steps": steps,
            "lanes": lanes,
        }

    r, group = start.r_threads, start.threads
    if start.resident:
        resident_threads = start.resident * group
        for threads in (r, r * 2, r // 2):
            for scale, prefetches in ((2, True), (2, False), (1, True)):
                shape = spread(
                    threads,
                    group // start.x_threads if start.x_threads == 1 and threads < r else group,
                )
                count = scale * resident_threads // max(shape["r_threads"] * shape["x_threads"], 1)
                yield {**shape, "resident": count, "prefetches": prefetches}
        yield {"resident": start.resident + 1}
        yield spread(r * 2, group, start.lanes // 2)
        return
    yield from (spread(threads, min(group, 128)) for threads in (r * 2, r // 2, r * 4, r // 4))
    yield from ({"x_threads": start.x_threads * 2}, {"x_threads": start.x_threads // 2})
    yield spread(r, group, start.lanes // 2)
    yield {"resident": max(1024 // group, 1), "prefetches": True}
    yield {**spread(r * 2, group), "resident": max(512 // group, 1), "prefetches": True}
