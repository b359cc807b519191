"""The three ways to run a function, and the proof that Slang's was really Slang's."""

from collections.abc import Callable
from typing import Any

import torch

from bench import timing
from bench.settings import Figures, Settings


def build(function: Callable[..., Any], compiler: str, settings: Settings) -> Callable[..., Any]:
    if compiler == "eager":
        return function
    # One worker compiles the same function at many shapes.
    torch._dynamo.config.recompile_limit = 256
    if compiler == "inductor":
        return torch.compile(function, dynamic=False, mode=settings.mode)
    options: dict[str, Any] = {"target": settings.target}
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
    if settings.device == "cuda":
        [figures] = timing.gpu_time([call], calls=1)
        figures = {"gpu_seconds": figures["seconds"], "kernels": figures["kernels"]}
        figures["triton_kernels"] = count(figures["kernels"], "triton")
        figures["slang_kernels"] = count(figures["kernels"], "slang_")
    if compiler != "slang":
        return figures
    if not settings.profiler_sees_kernels:
        figures["slang_kernels"] = _slang_launches(call)
    if figures.get("triton_kernels"):
        figures["failure"] = f"ran {figures['triton_kernels']} Triton kernels"
    elif not figures["slang_kernels"]:
        figures["failure"] = "ran no Slang kernel"
    return figures


def count(kernels: list[Figures], prefix: str) -> int:
    return sum(kernel["launches"] for kernel in kernels if kernel["name"].startswith(prefix))


def _slang_launches(call: Callable[[], object]) -> int:
    import slang_inductor

    before = slang_inductor.counters()["launches"]
    call()
    return slang_inductor.counters()["launches"] - before
