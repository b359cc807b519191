"""The optimizer suite: one AdamW step over GPT-2's 148 parameters, in float32.

Step time is wall time in a loop that does not wait for the GPU between steps, so the host's work
for so many tensors counts. After three steps each parameter's change is compared with eager's.
"""

import torch

from bench.harness import accuracy, compilers, timing
from bench.harness.settings import Figures, Settings, Task
from bench.suites.model_cases import MODELS

PROCESS_PER_TASK = True

_CASE = "adamw gpt2"
_CHECKED_STEPS = 3
_ERROR_BOUND = 1e-3
_BURSTS, _STEPS_PER_BURST = 11, 10


def cases(settings: Settings) -> list[str]:
    return list(filter(settings.selects, [_CASE]))


def tasks(settings: Settings) -> list[Task]:
    return [Task(_CASE, compiler, (_CASE,)) for compiler in settings.compilers]


def method(settings: Settings) -> str:
    return f"Wall time of a step, median of {_BURSTS} bursts. Eager is torch's default AdamW."


class Trial:
    def __init__(self, task: Task, settings: Settings) -> None:
        self._task = task
        self._settings = settings
        torch.manual_seed(0)
        with torch.device(settings.device):
            self._parameters = list(MODELS["gpt2"](settings.small).model.parameters())
        for parameter in self._parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer = torch.optim.AdamW(self._parameters)
        self._step = compilers.build(lambda: optimizer.step(), task.compiler, settings)

    def prepare(self) -> dict[str, Figures]:
        starts = [parameter.detach().clone() for parameter in self._parameters]
        twins = [start.clone() for start in starts]
        for twin, parameter in zip(twins, self._parameters, strict=True):
            twin.grad = parameter.grad
        reference = torch.optim.AdamW(twins)
        figures: Figures = {"first_call_seconds": timing.first_call(self._step)}
        reference.step()
        for _ in range(_CHECKED_STEPS - 1):
            self._step()
            reference.step()
        figures["error"] = error = max(
            accuracy.relative_error(parameter - start, twin - start)
            for parameter, twin, start in zip(self._parameters, twins, starts, strict=True)
        )
        if error > _ERROR_BOUND:
            figures["failure"] = f"wrong result: error {error:.2g} is over {_ERROR_BOUND:g}"
        return {_CASE: figures}

    def measure(self) -> dict[str, Figures]:
        timing.burst_time(self._step, 1, _STEPS_PER_BURST, wait_for_device=True)
        figures = timing.burst_time(self._step, _BURSTS, _STEPS_PER_BURST, wait_for_device=True)
        return {_CASE: figures | compilers.census(self._step, self._task.compiler, self._settings)}
