"""One workload under one compiler: checked against eager, and then timed."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from bench.harness import accuracy, compilers, timing
from bench.harness.settings import Settings
from bench.harness.trials import Trial
from bench.workloads.cases import WORKLOADS, Workload

_CALLS = 7


def stepper(workload: Workload, compiler: str, settings: Settings) -> Callable[[], list[Tensor]]:
    """A step gives the result or, in training, each parameter's gradient."""
    model = workload.model.train(workload.trains)
    function, parameters = compilers.build(model, compiler, settings), [*model.parameters()]

    def step() -> list[Tensor]:
        with torch.set_grad_enabled(workload.trains):
            result = function(*workload.inputs)
        return [*torch.autograd.grad(result, parameters)] if workload.trains else [result]

    return step


def _error(results: list[Tensor], reference: list[Tensor]) -> float:
    wide = [each.float() for each in reference]
    distance = math.hypot(*map(accuracy.distance, results, wide))
    return accuracy.ratio(distance, math.hypot(*map(accuracy.norm, wide)))


def trial(name: str, compiler: str, small: bool) -> Trial:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    settings = Settings("workloads", "", (compiler,), True, device, "default", small, 1, 0, None)
    torch.manual_seed(0)
    with torch.device(device):
        workload = WORKLOADS[name](small)
    step = stepper(workload, compiler, settings)
    error = _error(step(), stepper(workload, "eager", settings)())
    yield None
    figures = {"distance from eager, as a share of its norm": error}
    if settings.profiler_sees(compiler):
        torch.cuda.reset_peak_memory_stats()
        [timed] = timing.gpu_time([step], _CALLS)
        figures |= {
            "GPU ms": timed["seconds"] * 1e3,
            "launches": compilers.count(timed["kernels"], ""),
        }
        figures["peak MB"] = torch.cuda.max_memory_allocated() / 1e6
        for kernel in sorted(timed["kernels"], key=lambda each: -each["seconds"])[:8]:
            figures[f"ms in {kernel['launches']} of {kernel['name'][:70]}"] = (
                kernel["seconds"] * 1e3
            )
    elif compiler == "vulkan":
        figures["GPU ms"] = timing.vulkan_time([step], _CALLS, device)[0]["seconds"] * 1e3
    census = compilers.census(step, compiler, settings)
    if "failure" in census:
        raise RuntimeError(f"{name} {census['failure']}")
    yield figures | {key: census[key] for key in ("submits", "fallbacks") if key in census}
