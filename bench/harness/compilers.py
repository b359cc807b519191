"""The ways to run a function, and the proof that Slang's was really Slang's."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from bench.harness import timing
from bench.harness.settings import OURS, Figures, Settings
from slang_inductor.report.collect import Collector
from slang_inductor.runtime.observer import observing


def build(function: Callable[..., Any], compiler: str, settings: Settings) -> Callable[..., Any]:
    if compiler == "eager":
        return function
    # One worker compiles the same function at many shapes.
    torch._dynamo.config.recompile_limit = 256
    if compiler == "inductor":
        return torch.compile(function, dynamic=False, mode=settings.mode)
    options: dict[str, Any] = {"target": "auto"}
    if compiler == "vulkan":
        options = {"target": "vulkan", "resident_weights": settings.resident_weights}
    if settings.mode != "default":
        options["mode"] = settings.mode
    return torch.compile(function, dynamic=False, backend="slang", options=options)


def census(call: Callable[[], object], compiler: str, settings: Settings) -> Figures:
    """Counts one call's kernels by their maker. Slang fails with a Triton one, or none of its own.

    On CUDA this attaches the profiler, which can slow later launches, so it comes after timing.
    """
    figures: Figures = {}
    if compiler == "eager":
        return figures
    if settings.profiler_sees(compiler):
        [figures] = timing.gpu_time([call], calls=1)
        figures = {"gpu_seconds": figures["seconds"], "kernels": figures["kernels"]}
        figures["triton_kernels"] = count(figures["kernels"], "triton")
        figures["slang_kernels"] = count(figures["kernels"], "slang_")
    if compiler not in OURS:
        return figures
    if not settings.profiler_sees(compiler):
        figures |= _observe(call)
    if compiler == "vulkan":
        figures["gpu_seconds"] = timing.vulkan_time([call], 1, settings.device)[0]["seconds"]
    if figures.get("triton_kernels"):
        figures["failure"] = f"ran {figures['triton_kernels']} Triton kernels"
    elif not figures["slang_kernels"]:
        figures["failure"] = "ran no Slang kernel"
    return figures


def count(kernels: list[Figures], prefix: str) -> int:
    return sum(kernel["launches"] for kernel in kernels if kernel["name"].startswith(prefix))


def _observe(call: Callable[[], object]) -> Figures:
    with observing(Collector()) as collector:
        call()
    report = collector.report
    figures: Figures = {
        "slang_kernels": sum(kernel.calls for kernel in report.kernels),
        "fallbacks": dict(collections.Counter(fallback.op for fallback in report.fallbacks)),
    }
    if report.regions:
        figures["submits"] = len(report.regions)
        figures["bytes_to_device"] = sum(region.bytes_to_device for region in report.regions)
        figures["heap_bytes"] = [graph.heap_bytes for graph in report.graphs]
        figures["heap_over_live"] = max(g.heap_bytes / max(g.live_bytes, 1) for g in report.graphs)
    return figures
