"""Compiles for a device that is only described. No device is opened, and nothing runs."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch._functorch.config

from slang_inductor import compiling
from slang_inductor.codegen.shader import Shader
from slang_inductor.description import CPU, Description
from slang_inductor.lowering.context import Compilation, Request
from slang_inductor.options import Options
from slang_inductor.program.model import Program, Target
from slang_inductor.toolchain.choice import toolchain_for
from slang_inductor.tuning.variants import Variants

# A hit in a cache would lower nothing.
_UNCACHED = {"fx_graph_cache": False}


class _Lowered(BaseException):
    """Ends the call before its first graph runs. Dynamo would wrap an `Exception`."""


def programs(
    function: Callable[..., Any], arguments: Sequence[Any], device: Description
) -> list[Program]:
    """Of a function with no graph break: one for inference, or a forward and its backward.

    Tracing needs the arguments' device, so they may be on the CPU whatever the description is. The
    calls of ATen and the allocations are then the CPU's.
    """
    found: list[Program] = []

    def keep(compiled: Any, compilation: Compilation) -> Any:
        if compilation.program:
            found.append(compilation.program)
        return compiled

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        devices = compiling.devices_of(graph, inputs)
        main = compiling.main_device("auto", devices)
        targets = {torch.device("cpu"): Target(CPU), main: Target(device, main.index)}
        request = Request(Options(device.target), _UNCACHED, main, targets, runs_here=False)
        compiling.lower(graph, inputs, request, keep)
        raise _Lowered

    try:
        with torch._functorch.config.patch(
            enable_autograd_cache=False, force_non_lazy_backward_lowering=True
        ):
            torch.compile(function, backend=backend, fullgraph=True)(*arguments)
    except _Lowered:
        return found
    return []


def binaries(program: Program) -> dict[Shader, bytes]:
    """For the sizes that it was traced at. Tuning records apply as they would on the device."""
    devices = {}
    for entry in program.kernels:
        device = program.targets[entry.target].description
        shaders = Variants(entry, device, program.policy).expected_shaders()
        devices.update(dict.fromkeys(shaders, device))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        built = pool.map(lambda shader: toolchain_for(devices[shader]).build(shader), devices)
        return dict(zip(devices, built, strict=True))
