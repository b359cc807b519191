"""The model suite: inference, and a training step (forward, loss and backward; no optimizer).

Weights and activations are bfloat16. Each model, phase and compiler has a process of its own, so
its first call starts from empty caches. Step time is wall time in a loop that does not wait for the
GPU between steps. Peak memory is torch's allocator's, weights included; with CUDA graphs it is at
least the weights and the graphs' pool.

The logits, or the loss and each parameter's gradient, are compared with eager's in float32.
bfloat16's own error differs by orders of magnitude between them, so each tensor's bound is a
multiple of the error that eager makes in bfloat16, plus a small share of the tensor's norm.
"""

import copy
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.harness import accuracy, compilers, device, timing
from bench.harness.settings import Figures, Settings, Task
from bench.suites.model_cases import MODELS
from slang_inductor.commands.doctor import examine

PROCESS_PER_TASK = True

_EAGER_ERRORS_ALLOWED = 3
_SHARE_OF_NORM_ALLOWED = 0.01
_BURSTS = 7
_BURST_SECONDS = 0.05


def cases(settings: Settings) -> list[str]:
    every_case = [f"{model} {phase}" for phase in ("inference", "training") for model in MODELS]
    return list(filter(settings.selects, every_case))


def tasks(settings: Settings) -> list[Task]:
    chosen = [
        Task(case, compiler, (case,)) for case in cases(settings) for compiler in settings.compilers
    ]
    # Training takes longest. Eager's needs the most memory, which is free at the start.
    return sorted(
        chosen,
        key=lambda task: (
            (0, task.compiler != "eager")
            if task.workload.endswith("training")
            else (1, task.compiler == "eager")
        ),
    )


def method(settings: Settings) -> str:
    first_calls = "First calls had empty caches and ran one at a time."
    if settings.jobs > 1:
        first_calls = (
            f"First calls had empty caches and ran concurrently, up to {settings.jobs} at once, "
            f"Inductor's with {settings.inductor_compile_threads} compile processes each."
        )
    return (
        f"bfloat16 weights; training is forward, loss and backward. {first_calls} Against eager in "
        f"float32, each output and gradient is within {_EAGER_ERRORS_ALLOWED} times bfloat16 "
        f"eager's error plus {_SHARE_OF_NORM_ALLOWED:.0%} of its norm."
    )


def _logits(model: nn.Module, inputs: Tensor) -> Tensor:
    return model(inputs)


def _loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, -2).float(), labels.flatten())


def _cast(inputs: Tensor, dtype: torch.dtype) -> Tensor:
    return inputs.to(dtype) if inputs.is_floating_point() else inputs


class Trial:
    def __init__(self, task: Task, settings: Settings) -> None:
        self._task = task
        self._settings = settings
        name, phase = task.workload.split()
        self._trains = phase == "training"
        torch.manual_seed(0)
        with torch.device(settings.device):
            model, inputs, self._labels = MODELS[name](settings.small)
        self._model = model.bfloat16().train(self._trains)
        self._inputs = _cast(inputs, torch.bfloat16)
        device.release_memory()
        self._step = self._make_step(task.compiler, self._model, self._inputs)

    def prepare(self) -> dict[str, Figures]:
        figures: Figures = {
            "input_shape": list(self._inputs.shape),
            "parameters": sum(parameter.numel() for parameter in self._model.parameters()),
            "first_call_seconds": timing.first_call(self._step),
        }
        if self._task.compiler != "eager":
            device.release_memory()
            with device.lock.hold():
                # CUDA graphs record on the second call. The replay is what must be checked.
                self._step()
                figures |= self._check()
                if self._task.compiler == "vulkan":
                    examine("vulkan", self._settings.device).device.trim()
                device.release_memory()
        return {self._task.workload: figures}

    def measure(self) -> dict[str, Figures]:
        [warm_up] = timing.wall_time([self._step], calls=3)
        calls = math.ceil(_BURST_SECONDS / warm_up["min_seconds"])
        figures = timing.burst_time(self._step, _BURSTS, calls, wait_for_device=True)
        if self._settings.device == "cuda":
            figures["peak_bytes"] = self._peak_bytes()
        figures |= compilers.census(self._step, self._task.compiler, self._settings)
        return {self._task.workload: figures}

    def _make_step(
        self, compiler: str, model: nn.Module, inputs: Tensor
    ) -> Callable[[], list[Tensor]]:
        function = compilers.build(_loss if self._trains else _logits, compiler, self._settings)
        parameters = list(model.parameters())

        @torch.no_grad()
        def infer() -> list[Tensor]:
            return [function(model, inputs)]

        def train() -> list[Tensor]:
            torch.compiler.cudagraph_mark_step_begin()
            loss = function(model, inputs, self._labels)
            return [loss.detach(), *torch.autograd.grad(loss, parameters)]

        return train if self._trains else infer

    def _check(self) -> Figures:
        wide_model = copy.deepcopy(self._model).float()
        reference = self._make_step("eager", wide_model, _cast(self._inputs, torch.float32))()
        norms = [accuracy.norm(tensor) for tensor in reference]

        def distances(results: list[Tensor]) -> list[float]:
            return [accuracy.distance(*pair) for pair in zip(results, reference, strict=True)]

        eager_errors = distances(self._make_step("eager", self._model, self._inputs)())
        errors = distances(self._step())
        shares_of_bound = [
            accuracy.ratio(error, _EAGER_ERRORS_ALLOWED * eager + _SHARE_OF_NORM_ALLOWED * norm)
            for error, eager, norm in zip(errors, eager_errors, norms, strict=True)
        ]
        names = ["loss", *dict(self._model.named_parameters())] if self._trains else ["logits"]
        worst_share, worst_name = max(zip(shares_of_bound, names, strict=True))

        # The loss would swamp the gradients in an overall figure.
        overall = slice(1 if self._trains else 0, None)
        overall_norm = math.hypot(*norms[overall])
        figures: Figures = {
            "error": accuracy.ratio(math.hypot(*errors[overall]), overall_norm),
            "eager_error": accuracy.ratio(math.hypot(*eager_errors[overall]), overall_norm),
            "worst_tensor": worst_name,
            "worst_share_of_bound": worst_share,
        }
        if worst_share > 1:
            figures["failure"] = f"wrong result: {worst_name} is at {worst_share:.3g} of its bound"
        return figures

    def _peak_bytes(self) -> int:
        torch.cuda.reset_peak_memory_stats()
        resident = torch.cuda.memory_allocated()
        self._step()
        # A graph's replay allocates nothing, but its private pool stays reserved.
        graph_pools = sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if any(segment["segment_pool_id"])
        )
        return max(torch.cuda.max_memory_allocated(), resident + graph_pools)
