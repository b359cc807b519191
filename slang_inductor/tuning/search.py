"""Tries schedules on one site, and leaves its buffers as they were."""

import logging
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from slang_inductor.codegen.generate import AnySchedule, ScheduledKernel
from slang_inductor.errors import SlangError
from slang_inductor.stats import totals
from slang_inductor.tuning.agreement import agrees
from slang_inductor.tuning.site import Site

_log = logging.getLogger(__name__)

_REPEATS = 7
# A smaller gain is noise, and the heuristic's choice is the more widely tested.
_WORTHWHILE = 0.985


@dataclass(frozen=True)
class Outcome:
    schedule: AnySchedule
    seconds: float
    default_seconds: float


def search(
    site: Site,
    default: ScheduledKernel,
    others: Iterable[AnySchedule],
    build: Callable[[AnySchedule], ScheduledKernel],
) -> Outcome:
    kernel = site.kernel
    updated = kernel.writes & kernel.reads

    def measure(scheduled: ScheduledKernel) -> float:
        totals.tuning_trials += 1
        seconds = statistics.median(site.seconds(scheduled, lambda: restore(updated), _REPEATS))
        _log.debug("%s: %.1f us with %s", kernel.name, seconds * 1e6, scheduled.schedule)
        return seconds

    with site.preserving(kernel.writes) as restore:
        site.run(default)
        expected = {name: site.copy_of(name) for name in kernel.writes}
        best, default_seconds = default.schedule, measure(default)
        best_seconds = to_beat = default_seconds
        to_beat *= _WORTHWHILE
        for schedule in others:
            try:
                scheduled = build(schedule)
                restore(kernel.writes)
                site.run(scheduled)
                seconds = measure(scheduled)
                if seconds >= to_beat:
                    continue
                if not all(agrees(site, name, expected[name]) for name in kernel.writes):
                    raise SlangError("its result differs from the default schedule's")
            except (SlangError, torch.OutOfMemoryError) as error:
                _log.warning("Dropped %s for %s: %s", schedule, kernel.name, error)
                continue
            best, best_seconds, to_beat = schedule, seconds, seconds
    return Outcome(best, best_seconds, default_seconds)
