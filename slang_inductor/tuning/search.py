"""Tries schedules on one site, and leaves its buffers as they were."""

import logging
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from slang_inductor.codegen.program import AnySchedule, Program
from slang_inductor.errors import SlangError
from slang_inductor.stats import totals
from slang_inductor.tuning.site import Site

_log = logging.getLogger(__name__)

_REPEATS = 7
# A smaller gain is noise, and the heuristic's choice is the more widely tested.
_WORTHWHILE = 0.985
# Results are compared this many elements at a time, to need no third copy.
_PIECE = 1 << 18
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Outcome:
    schedule: AnySchedule
    seconds: float
    default_seconds: float


def search(
    site: Site,
    default: Program,
    others: Iterable[AnySchedule],
    build: Callable[[AnySchedule], Program],
) -> Outcome:
    kernel = site.kernel
    updated = kernel.writes & kernel.reads

    def measure(program: Program) -> float:
        totals.tuning_trials += 1
        seconds = statistics.median(site.seconds(program, lambda: restore(updated), _REPEATS))
        _log.debug("%s: %.1f us with %s", kernel.name, seconds * 1e6, program.schedule)
        return seconds

    with site.preserving(kernel.writes) as restore:
        site.run(default)
        expected = {name: site.copy_of(name) for name in kernel.writes}
        best, default_seconds = default.schedule, measure(default)
        best_seconds = to_beat = default_seconds
        to_beat *= _WORTHWHILE
        for schedule in others:
            try:
                program = build(schedule)
                restore(kernel.writes)
                site.run(program)
                seconds = measure(program)
                if seconds >= to_beat:
                    continue
                if not all(agrees(site, name, expected[name]) for name in kernel.writes):
                    raise SlangError("its result differs from the default schedule's")
            except (SlangError, torch.OutOfMemoryError) as error:
                _log.warning("Dropped %s for %s: %s", schedule, kernel.name, error)
                continue
            best, best_seconds, to_beat = schedule, seconds, seconds
    return Outcome(best, best_seconds, default_seconds)


def close_elements(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Up to the rounding that another order of summing brings, which scales with the largest."""
    close = actual == expected
    if (tolerance := _TOLERANCES.get(expected.dtype)) and len(expected):
        scale = expected.abs().nan_to_num(0, 0).amax()
        close |= (actual - expected).abs() <= tolerance * scale
        close |= actual.isnan() & expected.isnan()
    return close


def agrees(site: Site, buffer: str, expected: torch.Tensor) -> bool:
    verdict = torch.ones((), dtype=torch.bool, device=expected.device)
    for start in range(0, len(expected), _PIECE):
        wanted = expected[start : start + _PIECE]
        verdict &= close_elements(
            site.read(buffer, range(start, start + len(wanted))), wanted
        ).all()
    return bool(verdict)
