"""Finds each target's device. A target's bindings are imported only when it is used."""

import functools

import torch

from slang_inductor.description import CPU, Description
from slang_inductor.errors import TargetError
from slang_inductor.options import GRAPHICS_APIS, Options
from slang_inductor.program.model import Target
from slang_inductor.runtime.device import Device
from slang_inductor.runtime.streamed import device as streamed

# What lowering asks of a description. Schedules are chosen later, for the device that is found.
_LOWERED_FOR = ("owns_memory", "shares_memory", "has_float64", "adds_doubles")


@functools.cache
def open_device(target: str, cuda_index: int | None, choice: str | None) -> Device:
    if torch.version.hip and (target == "cuda" or cuda_index is not None):
        raise TargetError(
            "These tensors are ROCm's, which torch also calls cuda, and Slang kernels cannot reach "
            "them. Move the model and its inputs to slang_inductor.device(), which uses the same "
            "GPU through Vulkan."
        )
    if target == "vulkan":
        from slang_inductor.runtime.vulkan.device import open_vulkan

        return open_vulkan(cuda_index, choice)
    if target == "d3d12":
        from slang_inductor.runtime.d3d12.device import open_direct3d

        return open_direct3d(cuda_index, choice)
    if target == "cuda":
        from slang_inductor.runtime.direct.cuda import CudaDevice

        return CudaDevice(cuda_index or 0)
    from slang_inductor.runtime.direct.cpu import CpuDevice

    return CpuDevice()


def target_for(options: Options, tensors: torch.device) -> Target:
    """The CPU is described without being opened, so only its kernels need a C++ compiler."""
    name, choice = tensors.type, None
    if name == streamed.DEVICE_TYPE:
        return Target(own_device(options).description, is_torchs=True)
    if options.target in GRAPHICS_APIS:
        name, choice = options.target, options.choice(options.target)
    description = CPU if name == "cpu" else open_device(name, tensors.index, choice).description
    return Target(description, tensors.index, choice)


def own_device(options: Options) -> streamed.StreamedDevice:
    """The one that `device()` opened. The options must not name another."""
    device = streamed.current()
    api = device.description.target
    if options.target in GRAPHICS_APIS and options.target != api:
        raise TargetError(
            f"This process's slang device runs on {api}, and not on {options.target}. Torch allows "
            "one, so start another process for the other."
        )
    choice = options.choice(api)
    if choice is not None and (other := open_device(api, None, choice)) is not device.planned:
        raise TargetError(
            f"{api}_device={choice!r} names {other.name}, and this process's slang device is "
            f"{device.name}. Torch allows one, so start another process for another GPU."
        )
    return device


def open_target(target: Target) -> Device:
    wanted = target.description
    device = (
        streamed.current()
        if target.is_torchs
        else open_device(wanted.target, target.cuda_index, target.choice)
    )
    if not target.is_torchs and device.torch_device.index != target.cuda_index:
        raise TargetError(
            f"The program was traced with CPU tensors, which {device.name} cannot reach. Only "
            "its binaries are of use."
        )
    if lacking := _lacking(wanted, device.description):
        raise TargetError(
            f"The program was compiled for {wanted.model}, and counts on {', '.join(lacking)}, "
            f"which {device.name} lacks. Compile it again for this device."
        )
    return device


def _lacking(wanted: Description, found: Description) -> list[str]:
    return [trait for trait in _LOWERED_FOR if getattr(wanted, trait) > getattr(found, trait)]
