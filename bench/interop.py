"""What a call costs when CUDA tensors go through Vulkan: `python -m bench.interop`.

Each figure is wall time per call, in bursts that end with a wait for the GPU. The bare round trip
is a signal from CUDA, an empty submit and a wait in CUDA: what any such call must pay.
"""

import os
import sys
from collections.abc import Callable

import torch
from torch import Tensor

import slang_inductor as si
from bench.harness import timing
from slang_inductor.commands.doctor import examine

_SIZES = (2048, 2**26)
_CHAIN = 60
_SLANG = "float smooth(float x) { return x * x * (3 - 2 * x); }"


def smooth(x: Tensor) -> Tensor:
    return x * x * (3 - 2 * x)


def chain(matrix: Tensor, vector: Tensor) -> Tensor:
    for _ in range(_CHAIN):
        vector = (matrix * vector).sum(1).cos()
    return vector


def microseconds(call: Callable[[], object], calls: int = 50) -> float:
    timing.burst_time(call, 1, calls, wait_for_device=True)
    return timing.burst_time(call, 7, calls, wait_for_device=True)["seconds"] * 1e6


def on_vulkan(function: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], Tensor]:
    compiled = torch.compile(function, backend="slang", dynamic=False, options={"target": "vulkan"})
    torch.testing.assert_close(compiled(*inputs), function(*inputs))
    return lambda: compiled(*inputs)


def through_slangpy() -> Callable[[Tensor], Tensor]:
    # Its native bridge to torch is an extension that must be built against the installed torch.
    os.environ["SLANGPY_ALLOW_TORCH_FALLBACK"] = "1"
    import slangpy

    device = slangpy.create_torch_device(type=slangpy.DeviceType.vulkan)
    return slangpy.Module.load_from_source(device, "smooth", _SLANG).smooth


def main() -> None:
    finding = examine("vulkan", "cuda")
    device = finding.device or sys.exit(finding.problem)

    def round_trip() -> None:
        device.side.take_back(device.queue.submit([], device.side.hand_over()))

    print(f"{device.name}, torch {torch.__version__}")
    bare = microseconds(lambda: device.exclusively(round_trip))
    print(f"bare round trip: {bare:.0f} µs")

    call = on_vulkan(chain, torch.randn(32, 32).cuda() * 0.1, torch.randn(32).cuda())
    blocks, before = [*device.heaps.blocks, *device.lasting.blocks], si.counters()
    call()
    launches, submits = (si.counters()[name] - before[name] for name in ("launches", "submits"))
    time = microseconds(call)
    new = sum(block not in blocks for block in (*device.heaps.blocks, *device.lasting.blocks))
    print(f"{launches} kernels: {time:.0f} µs, {submits} submit, {new} new blocks of memory")

    inputs = [torch.rand(size, device="cuda") for size in _SIZES]
    ours = [microseconds(on_vulkan(smooth, x)) for x in inputs]
    print(f"{_SIZES[0]} floats: {ours[0]:.0f} µs, {ours[0] / bare:.2f} round trips")
    rival = through_slangpy()
    for x, time in zip(inputs, ours, strict=True):
        torch.testing.assert_close(rival(x), smooth(x))
        theirs = microseconds(lambda x=x: rival(x), calls=10)
        gain = f"{theirs / time:.1f} times faster"
        print(f"{len(x)} floats: {time:.0f} µs, SlangPy {theirs:.0f} µs, {gain}")


if __name__ == "__main__":
    main()
