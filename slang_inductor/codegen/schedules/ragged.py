"""The schedule of rows whose lengths come from data, such as the bags of an embedding."""

import math

from slang_inductor.codegen.counts import ceil_div, power_above, power_below
from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.codegen.schedules.schedule import Schedule
from slang_inductor.description import Description
from slang_inductor.ir import Facts, Kernel, range_of

_STEPS = 4
# Some rows may be far longer than the usual one, and each waits for its own threads.
_SHARE_OF_A_ROW_AT_ONCE = 2


def choose(kernel: Kernel, sizes: Facts, device: Description) -> Schedule:
    """Lanes run along the last parallel axis and stay within it, so they share one length."""
    assert kernel.ragged
    x_axes, r_axes = (tuple(a.name for a in side) for side in (kernel.parallel, kernel.reduced))
    narrowest = min(each.dtype.itemsize for each in kernel.accesses if each.dtype.is_float)
    width = range_of(kernel.parallel[-1].size, sizes)
    lanes = math.gcd(width.divisor, WIDEST_ACCESS // narrowest)
    columns = ceil_div(range_of(kernel.rows, sizes).high, lanes)
    usual, fitted = range_of(kernel.ragged.usual, sizes).high, device.heuristics
    group = max(min(fitted.group_threads // 2, device.max_threads), device.subgroup_size)
    r_threads = min(
        power_below(ceil_div(2 * device.processors * fitted.threads_to_fill, columns)),
        power_below(usual // (_STEPS * _SHARE_OF_A_ROW_AT_ONCE)),
        group // min(power_above(ceil_div(width.high, lanes)), 8, group),
    )
    steps = min(_STEPS, power_above(usual))
    return Schedule(x_axes, r_axes, "x", lanes, steps, group // r_threads, r_threads)
