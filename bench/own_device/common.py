"""What the trials share."""

import gc
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import slang_inductor as si

_LONG_RUN = 10_000


def opened(where: str) -> torch.device:
    torch.manual_seed(0)
    return si.device() if where == "slang" else torch.device(where)


def compiled(function: Callable[..., Any], where: str, **for_inductor: Any) -> Any:
    how = {"backend": "slang"} if where == "slang" else for_inductor
    return torch.compile(function, **how)


def measured(call: Callable[[], Any], calls: int, where: str, units: int = 1) -> dict[str, Any]:
    """`call` must end by reading a result. Figures are for one of its units, such as a token."""
    before, seconds = si.counters(), []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        seconds.append((time.perf_counter() - start) / units)
    figures = {"device": torch.get_device_module(where).get_device_name()}
    figures["ms"] = statistics.median(seconds) * 1e3
    if where == "slang":
        grown = ((name, total - before[name]) for name, total in si.counters().items())
        figures |= {name: count / calls / units for name, count in grown if name != "tuning_trials"}
    return figures


def growth(step: Callable[[int], Any], small: bool) -> dict[str, Any]:
    """Memory after a tenth of the steps, and after all."""

    def held() -> tuple[int, int, int]:
        gc.collect()
        process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return torch.slang.memory_allocated(), torch.slang.memory_reserved(), process

    steps, seen = _LONG_RUN // 10 if small else _LONG_RUN, []
    for number in range(1, steps + 1):
        step(number)
        if number in (steps // 10, steps):
            seen.append(held())
    names = "bytes allocated", "bytes reserved", "the process's peak bytes"
    return {"steps": steps} | {n: f"{a:,} to {b:,}" for n, a, b in zip(names, *seen, strict=True)}
