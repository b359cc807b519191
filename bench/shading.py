"""Users' Slang on CUDA, beside SlangPy and Inductor: `python -m bench.shading`.

The loss shades points with `examples/shading.slang`, between PyTorch ops. Each figure is wall time
per call, in bursts that end with a wait for the GPU. Gradients are checked against the PyTorch
twin's first.
"""

import functools
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import slang_inductor as si
from bench.harness import accuracy
from bench.interop import microseconds

_SOURCE = Path(__file__).parent.parent / "examples" / "shading.slang"
_POINTS, _FEW_POINTS = 2**24, 256
_ERROR_BOUND = 1e-3

Shader = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def twin(normal: Tensor, light: Tensor, albedo: Tensor, roughness: Tensor) -> Tensor:
    halfway = light + (torch.arange(3, device=light.device) == 2)
    halfway = halfway * halfway.square().sum(-1, keepdim=True).rsqrt()
    alpha = roughness[..., None].square()
    facing_light = (normal * light).sum(-1, keepdim=True).relu()
    facing_eye = normal[..., 2:].relu()
    aligned = (normal * halfway).sum(-1, keepdim=True).relu()
    spread = aligned * aligned * (alpha * alpha - 1) + 1
    facets = alpha * alpha / (math.pi * spread * spread + 1e-6)
    k = alpha / 2 + 1e-3
    visible = 0.25 / ((facing_light * (1 - k) + k) * (facing_eye * (1 - k) + k))
    return (albedo / math.pi + 0.04 * facets * visible) * facing_light


def loss(
    shade: Shader, normal: Tensor, light: Tensor, albedo: Tensor, roughness: Tensor, wanted: Tensor
) -> Tensor:
    shaded = shade(F.normalize(normal, dim=-1), light, albedo, roughness.sigmoid())
    return (shaded - wanted).square().mean()


def draw(points: int) -> list[Tensor]:
    """All but the last get gradients."""
    with torch.device("cuda"):
        light = F.normalize(torch.rand(points, 3), dim=-1)
        leaves = torch.randn(points, 3), light, torch.rand(points, 3), torch.rand(points)
        return [*(each.requires_grad_() for each in leaves), torch.rand(points, 3)]


def through_slangpy() -> Shader:
    # Its native bridge to torch is an extension that must be built against the installed torch.
    os.environ["SLANGPY_ALLOW_TORCH_FALLBACK"] = "1"
    import slangpy

    device = slangpy.create_torch_device(type=slangpy.DeviceType.cuda)
    return slangpy.Module.load_from_source(device, "shading", _SOURCE.read_text()).ggx


def main() -> None:
    torch.manual_seed(0)
    ours, inputs = si.load(_SOURCE).ggx, draw(_POINTS)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {_POINTS:,} points")

    def step(function: Callable[..., Tensor], shade: Shader) -> tuple[Tensor, ...]:
        return torch.autograd.grad(function(shade, *inputs), inputs[:-1])

    def report(name: str, function: Callable[..., Tensor], shade: Shader) -> None:
        call = functools.partial(step, function, shade)
        error = max(map(accuracy.relative_error, call(), expected))
        if error > _ERROR_BOUND:
            sys.exit(f"{name}: wrong gradients, with an error of {error:.2g}")
        print(f"{name}, forward and backward: {microseconds(call, calls=5):.0f} µs")

    expected = step(loss, twin)
    report("Slang, compiled", torch.compile(loss, backend="slang", fullgraph=True), ours)
    report("PyTorch twin, under Inductor", torch.compile(loss, fullgraph=True), twin)
    report("Slang, eager", loss, ours)
    rival = through_slangpy()
    report("SlangPy", loss, rival)

    few = [each.detach() for each in draw(_FEW_POINTS)[:-1]]
    for name, shade in (("Slang", ours), ("SlangPy", rival)):
        time = microseconds(functools.partial(shade, *few))
        print(f"{name}, one eager call on {_FEW_POINTS} points: {time:.0f} µs")


if __name__ == "__main__":
    main()
