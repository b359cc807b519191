"""The host suite: what a call costs the CPU, guards and wrapper included.

The tensors are tiny and the clock stops before the wait for the GPU. Calls come in bursts that fit
in the driver's launch queue, so the host never blocks on it. On the CPU the time includes the
kernels' own.
"""

from functools import partial

import torch
from torch import Tensor

from bench.harness import accuracy, compilers, timing
from bench.harness.settings import Figures, Settings, Task

PROCESS_PER_TASK = True

_KERNELS = {"1 kernel": 1, "100 kernels": 100}
_SIZE = 32
_BURSTS = 101
_KERNELS_PER_BURST = 200
_ERROR_BOUND = 1e-4


def cases(settings: Settings) -> list[str]:
    return list(filter(settings.selects, _KERNELS))


def tasks(settings: Settings) -> list[Task]:
    return [
        Task(case, compiler, (case,)) for case in cases(settings) for compiler in settings.compilers
    ]


def method(settings: Settings) -> str:
    return f"Host time per call, median of {_BURSTS} bursts. Eager runs three ops for each kernel."


def _chain(matrix: Tensor, vector: Tensor, kernels: int) -> Tensor:
    # Each element needs the whole of the previous vector, so no two steps can fuse.
    for _ in range(kernels):
        vector = (matrix * vector).sum(1).cos()
    return vector


class Trial:
    def __init__(self, task: Task, settings: Settings) -> None:
        self._task = task
        self._settings = settings
        self._kernels = _KERNELS[task.workload]
        torch.manual_seed(0)
        # Small enough that the chain damps rounding errors.
        self._matrix = torch.randn(_SIZE, _SIZE, device=settings.device) * 0.1
        self._vector = torch.randn(_SIZE, device=settings.device)
        function = compilers.build(_chain, task.compiler, settings)
        self._call = partial(function, self._matrix, self._vector, self._kernels)

    @torch.no_grad()
    def prepare(self) -> dict[str, Figures]:
        figures: Figures = {"first_call_seconds": timing.first_call(self._call)}
        # CUDA graphs record on the second call. The replay is what must be checked.
        self._call()
        reference = _chain(self._matrix.double(), self._vector.double(), self._kernels)
        figures["error"] = error = accuracy.relative_error(self._call(), reference)
        if error > _ERROR_BOUND:
            figures["failure"] = f"wrong result: error {error:.2g} is over {_ERROR_BOUND:g}"
        return {self._task.workload: figures}

    @torch.no_grad()
    def measure(self) -> dict[str, Figures]:
        calls = _KERNELS_PER_BURST // self._kernels
        timing.burst_time(self._call, _BURSTS // 10, calls, wait_for_device=False)
        figures = timing.burst_time(self._call, _BURSTS, calls, wait_for_device=False)
        figures |= compilers.census(self._call, self._task.compiler, self._settings)
        return {self._task.workload: figures}
