"""The compilers, and the GPU's time under each."""

import statistics
from collections.abc import Callable
from typing import Any

import torch

from bench.own_device.common import opened
from slang_inductor.runtime.streamed import device as streamed

COMPILERS = {
    "cuda": {"backend": "slang", "mode": "reduce-overhead"},
    "Inductor": {"mode": "reduce-overhead"},
    "Inductor max-autotune": {"mode": "max-autotune"},
    "device": {"backend": "slang"},
}
_HEAD_START_CYCLES = 2_000_000  # for each call
_CALLS, _ROUNDS = 16, 5


def device_for(how: str) -> torch.device:
    return opened("slang" if how == "device" else "cuda")


def gpu_seconds(call: Callable[[], Any], device: torch.device) -> float:
    """By the GPU's own clock: events around calls that are queued, or timestamps in each submit."""

    def on_cuda() -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES * _CALLS)
        start.record()
        for _ in range(_CALLS):
            call()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / 1e3

    def on_the_device() -> float:
        return sum(streamed.current().stream.seconds(call) for _ in range(_CALLS))

    timed = on_cuda if device.type == "cuda" else on_the_device
    return statistics.median(timed() for _ in range(_ROUNDS)) / _CALLS


def bandwidth_figures(
    seconds: float, read: int, device: torch.device, small: bool
) -> dict[str, Any]:
    """A copy is CUDA's where there is one, and counts what it reads and what it writes."""
    device = torch.device("cuda") if torch.cuda.is_available() else device
    source, target = torch.zeros(2, 2**10 if small else 2**28, device=device)
    copied = 2 * source.nbytes / gpu_seconds(lambda: target.copy_(source), device)
    return {
        "GPU ms": seconds * 1e3,
        "GB/s": read / seconds / 1e9,
        "share of copy bandwidth": read / seconds / copied,
    }
