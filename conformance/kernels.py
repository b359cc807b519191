"""The benchmarks' kernel suite, checked and not timed, so that it can run under a sanitizer.

It has the schedules that only large tensors get. The sizes are the small ones for CPU tensors.
"""

import torch

import slang_inductor as si
from bench.suites import kernel_cases
from bench.suites.kernels import ERROR_BOUND, Call
from conformance.settings import Settings, Verdict, first_line


def _workloads(settings: Settings) -> dict[str, tuple[kernel_cases.Workload, torch.dtype]]:
    return kernel_cases.by_name(small=settings.device == "cpu")


def cases(settings: Settings) -> list[str]:
    return [*_workloads(settings)]


def judge(case: str, settings: Settings) -> Verdict:
    workload, dtype = _workloads(settings)[case]
    torch.compiler.reset()
    compiled = torch.compile(
        workload.function, backend="slang", options={"target": settings.target}
    )
    before = si.counters()["launches"]
    call = Call(workload, compiled, dtype, settings.device)
    try:
        call.forward()
        if workload.trains:
            call.draw_output_gradient()
            call.backward()
    except Exception as error:
        return Verdict("raised", first_line(error))
    launched = si.counters()["launches"] > before
    if not (worst := max(call.errors())) <= ERROR_BOUND[dtype]:
        return Verdict("wrong", f"a relative error of {worst:.2g}", launched)
    return Verdict("kernel" if launched else "fallback", launched=launched)
