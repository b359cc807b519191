"""The programs of the benchmarks' kernel suite and models, at full size. Each is lowered once."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.decoding import models as decoding
from bench.suites import kernel_cases
from bench.suites.model_cases import MODELS
from conformance.drivers import log
from slang_inductor import ahead_of_time
from slang_inductor.description import Description
from slang_inductor.program import saving
from slang_inductor.program.model import Program
from slang_inductor.toolchain.cache import write_atomically

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

# Lowering asks for no trait in which these GPUs differ, so one program serves them all.
_ANY_GPU = Description(
    "vulkan",
    "any GPU",
    subgroup_size=32,
    max_threads=1024,
    processors=48,
    shared_bytes=32768,
    owns_memory=True,
    has_vendor_library=False,
    fixes_group_size=True,
)
_DISTINCT_LAYERS = 3


class _Blank(kernel_cases.Draw):
    """Tensors whose memory is never touched."""

    def normal(self, *shape: int, **_: float) -> Tensor:
        return self._empty(shape)

    uniform = normal


def _of_workload(workload: kernel_cases.Workload, dtype: torch.dtype) -> list[Program]:
    inputs = workload.inputs(_Blank(dtype, "cpu"))
    inputs = [x.requires_grad_(workload.trains and x.is_floating_point()) for x in inputs]
    return ahead_of_time.programs(workload.function, inputs, _ANY_GPU)


def _shorten(model: nn.Module) -> None:
    """Like layers share their kernels, so a stack needs only a first, a middle and a last."""
    for stack in [*model.modules()]:
        if isinstance(stack, nn.ModuleList | nn.Sequential) and len({*map(type, stack)}) == 1:
            del stack[_DISTINCT_LAYERS:]


def _of_model(name: str, trains: bool, dtype: torch.dtype) -> list[Program]:
    with torch.device("meta"):
        model, *tensors = MODELS[name](False)
    _shorten(model)
    model = model.to(dtype).train(trains)._apply(lambda x: torch.empty_like(x, device="cpu"))
    if tie := getattr(getattr(model, "transformer", None), "tie_weights", None):
        tie()  # Moving a model from the meta device parts the weights that it shares.
    inputs, labels = (torch.zeros_like(x, device="cpu") for x in tensors)

    def step(inputs: Tensor, labels: Tensor) -> Tensor:
        logits = model(inputs)
        return (
            F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten()) if trains else logits
        )

    with torch.set_grad_enabled(trains):
        inputs = inputs.to(dtype) if inputs.is_floating_point() else inputs
        return ahead_of_time.programs(step, (inputs, labels), _ANY_GPU)


@torch.no_grad()
def _of_decoding(bits: int, tokens: int) -> list[Program]:
    config = decoding.config_of("Llama", small=False)
    config.num_hidden_layers = _DISTINCT_LAYERS - 1
    model = decoding.model_of(config, bits, torch.device("meta"))
    model = model._apply(lambda x: torch.empty_like(x, device="cpu"))
    cache, inputs = decoding.cache_of(model, 1, 2304, 1), torch.zeros(1, tokens, dtype=torch.long)
    step = functools.partial(model, past_key_values=cache, logits_to_keep=1)
    return ahead_of_time.programs(lambda x: step(x).logits, [inputs], _ANY_GPU)


def _lowerings() -> Iterator[tuple[str, Callable[[], list[Program]]]]:
    for short, dtype in DTYPES.items():
        for workload in kernel_cases.workloads(dtype, small=False):
            yield f"{workload.name} {short}", functools.partial(_of_workload, workload, dtype)
        for name in MODELS:
            for phase in ("inference", "training"):
                lower = functools.partial(_of_model, name, phase == "training", dtype)
                yield f"{name} {phase} {short}", lower
    for name, bits, tokens in (("token", 16, 1), ("token", 4, 1), ("prompt", 4, 512)):
        yield f"{name} of {bits} bits f16", functools.partial(_of_decoding, bits, tokens)


def cases() -> list[str]:
    return [case for case, _ in _lowerings()]


def lower(folder: Path, case: str) -> None:
    """Keeps the case's programs in the folder, unless they are there."""
    if not (file := log.programs_file(folder, case)).exists():
        torch.compiler.reset()
        lines = [saving.dumps(program) for program in dict(_lowerings())[case]()]
        write_atomically(file, "\n".join(lines).encode())
