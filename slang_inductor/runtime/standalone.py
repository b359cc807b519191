"""Launches a shader outside any graph. Its arguments are some tensors' addresses, then numbers."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import TargetError
from slang_inductor.runtime.device import Device
from slang_inductor.runtime.direct import DirectDevice
from slang_inductor.runtime.graph import open_device


class Buffer(NamedTuple):
    tensor: torch.Tensor
    needed: bool
    """Whether what it holds now matters, as it does unless all of it gets written."""
    writes: bool


Launch = Callable[[Sequence[Buffer], bytes], None]


def span(tensor: torch.Tensor) -> int:
    """The bytes from its first element to its last."""
    if not tensor.numel():
        return 0
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in pairs)) * tensor.itemsize


def device_for(place: str, tensors: torch.device) -> Device:
    """`place` is an `Options.place`."""
    target, _, choice = place.partition(":")
    if tensors.type not in ("cpu", "cuda") or target not in ("auto", "vulkan", tensors.type):
        raise TargetError(
            f"The {target} target does not fit tensors on {tensors}. Move them, or load the module "
            "with another target."
        )
    return open_device(tensors.type if target == "auto" else target, tensors.index, choice or None)


def bind(
    device: Device, shader: Shader, grid: Sequence[int], block: Sequence[int], elements: int
) -> Launch:
    """`elements` is about how much work it is."""
    [function] = device.load([shader])
    if not isinstance(device, DirectDevice):
        from slang_inductor.runtime.vulkan.standalone import VulkanLaunch

        return VulkanLaunch(device, function, grid)  # type: ignore[arg-type]
    run = device.bind_packed(function, grid, block, elements)

    def launch(buffers: Sequence[Buffer], numbers: bytes) -> None:
        addresses = [each.tensor.data_ptr() for each in buffers]
        run(struct.pack(f"{len(addresses)}Q", *addresses) + numbers)

    return launch
