"""Picks the schedule of products with few rows. Their time is that of reading the weights."""

import dataclasses
import math
from collections.abc import Iterator

from slang_inductor.codegen.counts import ceil_div, power_above, power_below
from slang_inductor.codegen.passes.thin import Thin
from slang_inductor.codegen.schedules import heuristics
from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.codegen.schedules.schedule import Schedule
from slang_inductor.description import Description
from slang_inductor.ir import Facts, range_of

_MOST_SUMS = 32  # for a thread
_MOST_ITERATIONS = 16
_FEWEST_THREADS = 64  # along a sum


def suits(rows: int, is_packed: bool, device: Description) -> bool:
    """With more rows, plain arithmetic takes longer than memory, and matrix units do not."""
    fitted = device.heuristics
    if device.serial or not is_packed:
        return not device.serial and rows <= fitted.most_thin_rows
    return rows <= fitted.most_thin_rows * (4 if device.has_vendor_library else 1)


def choose(thin: Thin, sizes: Facts, device: Description) -> Schedule:
    fitted, sums = device.heuristics, len(thin.weights)
    wanted = min(fitted.thin_outputs // sums, _MOST_SUMS // (sums * thin.row_count))
    outputs = power_below(wanted) if thin.is_deep else 1
    while not thin.allows(outputs):
        outputs //= 2
    if thin.is_deep and (schedule := _in_one_group(thin, outputs, sizes, device)):
        return schedule
    general = heuristics.choose(thin.rewritten(outputs), sizes, device)
    return dataclasses.replace(general, outputs=outputs)


def _in_one_group(thin: Thin, outputs: int, sizes: Facts, device: Description) -> Schedule | None:
    """None where a sum should be split among groups, or has odd ends."""
    fitted, kernel = device.heuristics, thin.rewritten(outputs)
    length, rows = kernel.row_size.constant or 1, range_of(kernel.rows, sizes).high
    itemsize = max(thin.weights[0].dtype.itemsize, 4 if thin.is_packed else 1)
    # The rows' elements for a wider load of packed weights would lie in too many cache lines.
    lanes = math.gcd(2 if thin.is_packed else WIDEST_ACCESS // itemsize, length)
    if lanes * itemsize < WIDEST_ACCESS and not thin.is_packed:
        return None
    group = min(max(fitted.group_threads, device.subgroup_size), device.max_threads)
    # Merging threads' sums takes arithmetic, of which unpacking leaves little to spare.
    wanted = device.processors * fitted.thin_threads_to_fill // (4 if thin.is_packed else 1)
    filling = power_below(wanted // max(rows, 1))
    threads = min(max(filling, _FEWEST_THREADS), group, power_above(length // lanes))
    loaded = len(thin.weights) * outputs * lanes * itemsize
    steps = min(power_below(fitted.bytes_in_flight // loaded), ceil_div(length, lanes * threads))
    if rows < device.processors and length > _MOST_ITERATIONS * lanes * threads * steps:
        return None
    x_threads = max(group // 2, device.subgroup_size) // threads or 1
    axes = tuple(axis.name for axis in kernel.parallel), (kernel.reduced[0].name,)
    return Schedule(*axes, "r", lanes, steps, x_threads, threads, outputs=outputs)


def changes(start: Schedule) -> Iterator[dict[str, int]]:
    """For the tuner."""
    x, r = start.x_threads, start.r_threads
    spreads = (x, r), (max(x // 2, 1), r * 2), (x * 2, r // 2)
    for outputs in (start.outputs, start.outputs * 2, max(start.outputs // 2, 1)):
        yield from ({"outputs": outputs, "x_threads": x, "r_threads": r} for x, r in spreads)
    yield from ({"steps": start.steps * 2}, {"steps": start.steps // 2}, {"x_threads": x * 2})
