"""Vulkan's matmul, convolution and attention beside CUDA's libraries: `python -m bench.matrices`.

Each figure is the GPU's own time, and the median of 15 calls. Copies to and from Vulkan's memory do
not count. Results are first compared with the library's in float32. An argument filters by name.
"""

import re
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.harness import accuracy, timing
from slang_inductor.commands.doctor import examine

_CALLS = 15
_ERRORS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class Case(NamedTuple):
    function: Callable[..., Tensor]
    inputs: Callable[[], list[Tensor]]
    trains: bool = False


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _product(m: int, k: int, n: int, order: str, dtype: torch.dtype = torch.bfloat16) -> Case:
    """`order` says for each operand whether it is transposed, as in BLAS."""

    def operand(rows: int, columns: int, letter: str) -> Tensor:
        stored = _normal(*(rows, columns)[:: -1 if letter == "T" else 1], dtype=dtype)
        return stored.T if letter == "T" else stored

    return Case(lambda a, b: a @ b, lambda: [operand(m, k, order[0]), operand(k, n, order[1])])


def _convolution(channels: int, side: int) -> Case:
    shapes = (64, channels, side, side), (channels, channels, 3, 3)
    return Case(
        lambda x, weight: F.conv2d(x, weight, padding=1),
        lambda: [_normal(*shape).to(memory_format=torch.channels_last) for shape in shapes],
        trains=True,
    )


def _attention(head: int) -> Case:
    return Case(
        lambda *operands: F.scaled_dot_product_attention(*operands, is_causal=True),
        lambda: [_normal(512 // head, 16, 2048, head) for _ in range(3)],
        trains=True,
    )


CASES = {
    "4096³ float16": _product(4096, 4096, 4096, "NN", torch.float16),
    "4096³ bfloat16": _product(4096, 4096, 4096, "NN"),
    "4096³ float32": _product(4096, 4096, 4096, "NN", torch.float32),
    "GPT-2 projection": _product(8192, 768, 768, "NN"),
    "GPT-2 MLP, down": _product(8192, 3072, 768, "NN"),
    "GPT-2 weight gradient": _product(768, 8192, 3072, "TN"),
    "GPT-2 logits": _product(8192, 768, 50257, "NT"),
    "BERT MLP, up": _product(8192, 768, 3072, "NT"),
    "Llama MLP, up": _product(8192, 1024, 2816, "NT"),
    "one row, NT": _product(1, 8192, 16384, "NT"),
    "one row, NN": _product(1, 8192, 16384, "NN"),
    "eight rows": _product(8, 8192, 16384, "NT"),
    "3x3 convolution, 64 channels": _convolution(64, 56),
    "3x3 convolution, 256 channels": _convolution(256, 14),
    "causal attention, heads of 64": _attention(64),
    "causal attention, heads of 128": _attention(128),
}


def _stages(
    function: Callable[..., Tensor], inputs: list[Tensor], trains: bool
) -> list[Callable[[], list[Tensor]]]:
    inputs = [each.detach().requires_grad_(trains) for each in inputs]
    results = [function(*inputs)]
    gradient = torch.arange(results[0].numel(), device="cuda").remainder(5).sub(2)
    gradient = torch.empty_like(results[0]).copy_(gradient.view(results[0].shape))

    def forward() -> list[Tensor]:
        results[:] = [function(*inputs)]
        return [*results]

    return (
        [forward, lambda: [*torch.autograd.grad(results, inputs, gradient)]]
        if trains
        else [forward]
    )


def _measure(name: str, case: Case, bandwidth: float) -> None:
    inputs = case.inputs()
    torch.compiler.reset()
    options = {"target": "vulkan"}
    compiled = torch.compile(case.function, backend="slang", dynamic=False, options=options)
    ours = _stages(compiled, inputs, case.trains)
    exact = _stages(case.function, [each.float() for each in inputs], case.trains)
    for stage, reference in zip(ours, exact, strict=True):
        error = max(map(accuracy.relative_error, stage(), reference()))
        if error > _ERRORS[inputs[0].dtype]:
            sys.exit(f"{name}: wrong result, with a relative error of {error:.1e}")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        theirs = timing.gpu_time(_stages(case.function, inputs, case.trains), _CALLS)
    times = zip(timing.vulkan_time(ours, _CALLS, "cuda"), theirs, strict=True)
    for stage, (own, rival) in zip(("", ", backward"), times, strict=False):
        seconds, rivals = own["seconds"], rival["seconds"]
        share = sum(each.nbytes for each in inputs) / seconds / bandwidth
        print(
            f"{name + stage:42} {seconds * 1e6:7.0f} {rivals * 1e6:7.0f} {rivals / seconds:6.2f}",
            f"{share:.0%} of copy bandwidth" if "row" in name else "",
        )


def main() -> None:
    finding = examine("vulkan", "cuda")
    device = finding.device or sys.exit(finding.problem)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    source = torch.zeros(2**28, device="cuda")
    [copying] = timing.gpu_time([source.clone], _CALLS)
    bandwidth = 2 * source.nbytes / copying["seconds"]
    print(f"{device.name}, torch {torch.__version__}, copies {bandwidth / 1e9:.0f} GB/s")
    print(f"{'µs':42} {'Vulkan':>7} {'CUDA':>7} {'speed':>6}")
    for name, case in CASES.items():
        if re.search("".join(sys.argv[1:]), name):
            _measure(name, case, bandwidth)


if __name__ == "__main__":
    main()
