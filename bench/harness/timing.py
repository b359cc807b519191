"""Clocks. `seconds` is a median, and `spread` the interquartile range as a share of it.

A call is a sequence of stages, such as a forward and its backward, which are timed apart.
"""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from bench.harness import device
from bench.harness.settings import Figures
from slang_inductor.commands.doctor import examine

Stage = Callable[[], object]

# The kernel of `torch.cuda._sleep`, which marks the boundaries between stages in a profile.
_MARKER = "spin_kernel"
# The profiler drops events that its estimate of the GPU's clock puts outside the recording. These
# are the idle times around the calls, for the first try and the next ones.
_MARGINS_SECONDS = (0.002, 0.05, 0.5)


class _Launch(NamedTuple):
    name: str
    seconds: float


def first_call(stage: Stage) -> float:
    """Wall seconds, less any wait for other workers to leave the GPU."""
    start = time.perf_counter() - device.lock.waited_seconds
    stage()
    device.synchronize()
    return time.perf_counter() - device.lock.waited_seconds - start


def gpu_time(stages: Sequence[Stage], calls: int) -> list[Figures]:
    """Sums the durations of each stage's kernels, memsets and copies, so gaps do not count."""
    for margin in _MARGINS_SECONDS:
        segments = _profile(list(stages) * calls, margin)
        if len(segments) == calls * len(stages) and all(segments):
            return [_summarise_launches(segments[i :: len(stages)]) for i in range(len(stages))]
    raise RuntimeError(f"the profile has kernels of {sum(map(bool, segments))} stages only")


def vulkan_time(stages: Sequence[Stage], calls: int, tensors: str) -> list[Figures]:
    """Sums the device's own time for each stage's submits, barriers included and copies not."""
    vulkan = examine("vulkan", tensors).device
    samples: list[list[float]] = [[] for _ in stages]
    for _ in range(calls):
        for stage, stage_samples in zip(stages, samples, strict=True):
            with _timing_submits(vulkan) as seconds:
                stage()
            stage_samples.append(sum(seconds))
    return [_summarise(stage_samples) for stage_samples in samples]


@contextlib.contextmanager
def _timing_submits(vulkan: Any) -> Iterator[list[float]]:
    seconds: list[float] = []
    run = vulkan.transport.run

    def run_timed(uploads: Any, work: Any, downloads: Any) -> None:
        run(uploads, work and work._replace(timing=(vulkan.stopwatch, seconds)), downloads)

    with mock.patch.object(vulkan.transport, "run", run_timed):
        yield seconds


def attach_profiler() -> None:
    """Pays for the profiler's slow first start."""
    _profile([], margin=0)


def wall_time(stages: Sequence[Stage], calls: int) -> list[Figures]:
    samples: list[list[float]] = [[] for _ in stages]
    device.synchronize()
    for _ in range(calls):
        for stage, stage_samples in zip(stages, samples, strict=True):
            start = time.perf_counter()
            stage()
            device.synchronize()
            stage_samples.append(time.perf_counter() - start)
    return [_summarise(stage_samples) for stage_samples in samples]


def burst_time(call: Stage, bursts: int, calls_per_burst: int, wait_for_device: bool) -> Figures:
    """Wall time per call when calls follow each other at once, as in a real loop."""
    samples = []
    for _ in range(bursts):
        device.synchronize()
        start = time.perf_counter()
        for _ in range(calls_per_burst):
            call()
        if wait_for_device:
            device.synchronize()
        samples.append((time.perf_counter() - start) / calls_per_burst)
    device.synchronize()
    return _summarise(samples)


def _profile(stages: Sequence[Stage], margin: float) -> list[list[_Launch]]:
    """What the GPU ran between each marker and the next."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        time.sleep(margin)
        torch.cuda._sleep(1)
        for stage in stages:
            stage()
            torch.cuda._sleep(1)
        torch.cuda.synchronize()
        time.sleep(margin)

    segments: list[list[_Launch]] = [[]]
    for event in sorted(profiler.events(), key=lambda event: event.time_range.start):
        if event.device_type != DeviceType.CUDA or event.is_user_annotation:
            continue
        if _MARKER in event.name:
            segments.append([])
        else:
            segments[-1].append(_Launch(event.name, event.time_range.elapsed_us() * 1e-6))
    return segments[1:-1]


def _summarise(samples: list[float]) -> Figures:
    median = statistics.median(samples)
    figures: Figures = {"seconds": median, "min_seconds": min(samples), "samples": len(samples)}
    if len(samples) > 1:
        low, _, high = statistics.quantiles(samples, method="inclusive")
        figures["spread"] = (high - low) / median
    return figures


def _summarise_launches(calls: list[list[_Launch]]) -> Figures:
    totals = [sum(launch.seconds for launch in call) for call in calls]
    median_call = calls[totals.index(statistics.median_low(totals))]
    durations = defaultdict(list)
    for launch in median_call:
        durations[launch.name].append(launch.seconds)
    # ATen's template names run to thousands of characters.
    kernels = [
        {"name": name[:200], "launches": len(seconds), "seconds": sum(seconds)}
        for name, seconds in durations.items()
    ]
    return {**_summarise(totals), "kernels": kernels}
