"""The kernel suite: how close to the memory's speed one fused function runs.

Time is the sum of the durations of a call's kernels, memsets and copies in a profile, so launch
gaps count for no compiler. On Vulkan it is the time between two timestamps around a submit's
dispatches, so barriers count and copies do not. On the CPU it is wall time.

A `_fwd` case is the training forward, and a `_bwd` case is what autograd
then runs. Bytes are the fewest possible: each input read once and each output written once.

Each output, gradient and mutated input is compared with eager's in the next wider float type, by
‖result - reference‖ / ‖reference‖. Eager itself is timed unchecked.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from bench.harness import compilers, device, timing
from bench.harness.results import COPY_CASE
from bench.harness.settings import Figures, Settings, Task
from bench.suites import kernel_cases
from bench.suites.kernel_cases import Draw, Workload

PROCESS_PER_TASK = False

ERROR_BOUND = {torch.bfloat16: 1e-2, torch.float32: 1e-4}
_WIDER = {torch.bfloat16: torch.float32, torch.float32: torch.float64}
_WARM_UP_CALLS = 5
_TIMED_CALLS = 15

_attach_profiler_once = functools.cache(timing.attach_profiler)


def _stage_cases(name: str, workload: Workload) -> list[str]:
    if not workload.trains:
        return [name]
    return [name.replace(" ", f"_{stage} ") for stage in ("fwd", "bwd")]


def cases(settings: Settings) -> list[str]:
    return [
        case
        for name, (workload, _) in kernel_cases.by_name(settings.small).items()
        for case in _stage_cases(name, workload)
        if settings.selects(case)
    ]


def tasks(settings: Settings) -> list[Task]:
    chosen = [
        Task(name, compiler, selected)
        for name, (workload, _) in kernel_cases.by_name(settings.small).items()
        if (selected := tuple(filter(settings.selects, _stage_cases(name, workload))))
        for compiler in settings.compilers
    ]
    # The slowest first, so that the workers finish together.
    chosen.sort(key=lambda task: (task.compiler == "eager", -len(task.cases), task.compiler))
    return [*chosen, Task(COPY_CASE, "eager", (COPY_CASE,))]


def method(settings: Settings) -> str:
    clock = "GPU time without launch gaps" if settings.device == "cuda" else "Wall time"
    return (
        f"{clock}, median of {_TIMED_CALLS} calls. % is the share of the copy bandwidth. "
        f"Error is relative to eager in a wider type, and at most "
        f"{ERROR_BOUND[torch.bfloat16]:g} in bf16 and {ERROR_BOUND[torch.float32]:g} in f32."
    )


class Call:
    """A function on its inputs, as stages that keep what they produce."""

    def __init__(
        self,
        workload: Workload,
        function: Callable[..., Tensor | None],
        dtype: torch.dtype,
        device: str,
        widened: bool = False,
    ) -> None:
        self._dtype, self._device, self._draw = dtype, device, Draw(dtype, device)
        inputs = workload.inputs(self._draw)
        if widened:
            inputs = [x.to(_WIDER[dtype]) if x.is_floating_point() else x for x in inputs]
        self.inputs = inputs
        self.output: Tensor | None = None
        self.output_gradient: Tensor | None = None
        self._gradients: tuple[Tensor, ...] = ()
        self._workload = workload
        self._function = function
        self._leaves = [
            x.requires_grad_() for x in inputs if workload.trains and x.is_floating_point()
        ]

    def forward(self) -> None:
        self.output = self._function(*self.inputs)

    def draw_output_gradient(self) -> None:
        assert self.output is not None
        self.output_gradient = self._draw.normal(*self.output.shape)

    def backward(self) -> None:
        assert self.output is not None
        self._gradients = torch.autograd.grad(self.output, self._leaves, self.output_gradient)

    def written(self, backward: bool) -> list[Tensor]:
        if backward:
            return list(self._gradients)
        mutated = [self.inputs[position] for position in self._workload.mutates]
        return mutated if self.output is None else [self.output, *mutated]

    def bytes_moved(self, backward: bool) -> int:
        read = self._workload.input_bytes(self.inputs, backward)
        if backward and self.output_gradient is not None:
            read += self.output_gradient.nbytes
        return read + sum(tensor.nbytes for tensor in self.written(backward))

    def errors(self) -> list[float]:
        """The largest error of each stage that has run."""
        workload, stages = self._workload, [False]
        # Its inputs are drawn again, as this call may have changed its own.
        function = workload.reference or workload.function
        reference = Call(workload, function, self._dtype, self._device, widened=True)
        reference.forward()
        if self.output_gradient is not None:
            reference.output_gradient = self.output_gradient.to(_WIDER[self._dtype])
            reference.backward()
            stages.append(True)
        return [
            max(
                workload.error(actual, expected)
                for actual, expected in zip(
                    self.written(backward), reference.written(backward), strict=True
                )
            )
            for backward in stages
        ]


class Trial:
    """Holds no tensor between its steps, as all the cases together would not fit on the card."""

    def __init__(self, task: Task, settings: Settings) -> None:
        self._task = task
        self._settings = settings
        if task.workload == COPY_CASE:
            self._workload, self._dtype = kernel_cases.plain_copy(settings.small), torch.float32
        else:
            self._workload, self._dtype = kernel_cases.by_name(settings.small)[task.workload]
        self._cases = _stage_cases(task.workload, self._workload)
        self._with_backward = self._workload.trains and self._cases[1] in task.cases
        self._function = compilers.build(self._workload.function, task.compiler, settings)

    def prepare(self) -> dict[str, Figures]:
        if self._settings.profiler_sees(self._task.compiler):
            _attach_profiler_once()
        call, first_call_seconds = self._first_call()
        stages: list[Figures] = [
            {
                "shapes": [list(tensor.shape) for tensor in call.inputs],
                "bytes": call.bytes_moved(backward=stage == 1),
                "first_call_seconds": seconds,
            }
            for stage, seconds in enumerate(first_call_seconds)
        ]
        if self._task.compiler != "eager":
            with device.lock.hold():
                errors = call.errors()
                device.release_memory()
            bound = ERROR_BOUND[self._dtype]
            for figures, error in zip(stages, errors, strict=True):
                figures["error"] = error
                if error > bound:
                    figures["failure"] = f"wrong result: error {error:.2g} is over {bound:g}"
        return self._by_case(stages)

    def measure(self) -> dict[str, Figures]:
        call, _ = self._first_call()
        stages = [call.forward, call.backward] if self._with_backward else [call.forward]
        timing.wall_time(stages, _WARM_UP_CALLS)
        if self._task.compiler == "vulkan":
            return self._by_case(timing.vulkan_time(stages, _TIMED_CALLS, self._settings.device))
        if self._settings.device == "cpu":
            return self._by_case(timing.wall_time(stages, _TIMED_CALLS))
        times = timing.gpu_time(stages, _TIMED_CALLS)
        for figures in times:
            if self._task.compiler == "slang" and compilers.count(figures["kernels"], "triton"):
                figures["failure"] = "ran a Triton kernel"
        return self._by_case(times)

    def _first_call(self) -> tuple[Call, list[float]]:
        call = Call(self._workload, self._function, self._dtype, self._settings.device)
        seconds = [timing.first_call(call.forward)]
        if self._with_backward:
            call.draw_output_gradient()
            seconds.append(timing.first_call(call.backward))
        return call, seconds

    def _by_case(self, stages: list[Figures]) -> dict[str, Figures]:
        figures = dict(zip(self._cases, stages, strict=False))
        return {case: figures[case] for case in self._task.cases}
