"""Vulkan behind the interface of `runtime/planned/`."""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import TargetError, UnsupportedError
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.sides import HostSide, Side
from slang_inductor.runtime.vulkan import api, memory, physical, probes
from slang_inductor.runtime.vulkan.api import ffi, lib, vk
from slang_inductor.runtime.vulkan.commands import Pipelines, Timestamps
from slang_inductor.runtime.vulkan.queue import VulkanQueue
from slang_inductor.toolchain.spirv import capabilities

# SPIR-V's capabilities that a device may lack: what each is for, and its feature.
_OPTIONAL = {
    9: ("float16", "shaderFloat16"),
    10: ("float64", "shaderFloat64"),
    12: ("64-bit atomics", "shaderBufferInt64Atomics"),
    22: ("16-bit integers", "shaderInt16"),
    39: ("8-bit integers", "shaderInt8"),
}


def _queue_family(families: Sequence[Any]) -> int:
    """One without graphics takes turns with CUDA sooner, and leaves the desktop its queue."""
    flags = [family.queueFlags for family in families]
    able = (at for at, each in enumerate(flags) if each & lib.VK_QUEUE_COMPUTE_BIT)
    return min(
        able,
        key=lambda at: (not families[at].timestampValidBits, flags[at] & lib.VK_QUEUE_GRAPHICS_BIT),
    )


def _create_device(
    hardware: physical.PhysicalDevice, more_extensions: Sequence[str]
) -> tuple[Any, int]:
    """Returns the device, and its queue's family."""
    families = api.listed(lib.vkGetPhysicalDeviceQueueFamilyProperties, hardware.handle)
    family = _queue_family(families)
    structs = physical.feature_structs(hardware.extensions)
    for _, part, names in structs:
        for name in names:
            setattr(part, name, name in hardware.features)
    wanted = {extension for extension, _ in physical.FEATURES.values()} & hardware.extensions
    queues = [vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])]
    description = vk.VkDeviceCreateInfo(
        pQueueCreateInfos=queues, ppEnabledExtensionNames=[*wanted, *more_extensions]
    )
    api.chain(description, *(each for each, _, _ in structs))
    return api.create(lib.vkCreateDevice, hardware.handle, description), family


class VulkanDevice(PlannedDevice):
    api = "Vulkan"

    def __init__(self, hardware: physical.PhysicalDevice, cuda_index: int | None) -> None:
        self.hardware, self.name = hardware, str(hardware)
        side: Side
        if cuda_index is None:
            queue = self._create_queue(())
            side = HostSide(queue)
        else:
            from slang_inductor.runtime.vulkan import cuda_side

            queue = self._create_queue(cuda_side.EXTENSIONS)
            side = cuda_side.CudaSide(cuda_index, self.handle, queue)
        self._cached_by_host = hardware.unified and self._has_memory(_UNIFIED)
        shares_memory = side.asynchronous or self._cached_by_host
        description = dataclasses.replace(hardware.description, shares_memory=shares_memory)
        super().__init__(description, queue, side, hardware.allocation_limit)

    def _create_queue(self, interop_extensions: Sequence[str]) -> VulkanQueue:
        self.handle, family = _create_device(self.hardware, interop_extensions)
        self.pipelines = Pipelines(self.handle, self.hardware.subgroup_size)
        return VulkanQueue(self.handle, family, self.pipelines.layout, bool(interop_extensions))

    def _has_memory(self, flags: int) -> bool:
        offered = ffi.new("VkPhysicalDeviceMemoryProperties*")
        lib.vkGetPhysicalDeviceMemoryProperties(self.hardware.handle, offered)
        kinds = offered.memoryTypes[0 : offered.memoryTypeCount]
        return any(kind.propertyFlags & flags == flags for kind in kinds)

    def _device_block(self, size: int) -> memory.VulkanBlock:
        flags = _UNIFIED if self._cached_by_host else memory.LOCAL
        return self._block(size, (flags,), exported=self.side.asynchronous)

    def _staging_block(self, size: int) -> memory.VulkanBlock:
        return self._block(size, (memory.MAPPED | memory.CACHED, memory.MAPPED), exported=False)

    def _block(self, size: int, flags: tuple[int, ...], exported: bool) -> memory.VulkanBlock:
        block = memory.VulkanBlock(self.hardware, self.handle, size, flags, exported)
        if exported:
            try:
                self.side.map(block)  # type: ignore[attr-defined]
            except BaseException:
                block.destroy()
                raise
        return block

    def _new_stopwatch(self) -> Timestamps:
        return Timestamps(self.handle, self.hardware.tick_seconds)

    def _load(self, shader: Shader, binary: bytes) -> Any:
        for number in capabilities(binary) & _OPTIONAL.keys():
            what, feature = _OPTIONAL[number]
            if feature not in self.hardware.features:
                raise UnsupportedError(
                    f"Kernel {shader.name} needs {what}, which {self.name} lacks. Use 32-bit "
                    "numbers there."
                )
        if shader.threads > self.hardware.largest_block:
            raise UnsupportedError(
                f"Kernel {shader.name} has blocks of {shader.threads} threads, and {self.name} "
                f"allows {self.hardware.largest_block}. Use a smaller blockSize."
            )
        return self.pipelines.create(binary, self.description.is_whole_subgroups(shader.threads))


_UNIFIED = memory.LOCAL | memory.MAPPED | memory.CACHED
# Threads must not open one device twice: what one graph leaves there, another finds by address.
_opening = threading.RLock()


def open_vulkan(cuda_index: int | None, choice: str | None) -> VulkanDevice:
    uuid = None
    if cuda_index is not None:
        from slang_inductor.runtime.vulkan.cuda_side import device_uuid

        uuid = device_uuid(cuda_index)
    with _opening:
        hardware = physical.choose(physical.listed(), choice, uuid)
        device = _open(hardware, cuda_index)
    if device is None:
        raise TargetError(
            f"{hardware} stops loops after 65,535 iterations, "
            "and would give wrong results. Install a newer lavapipe, such as conda-forge's "
            "mesa-lavapipe, and set VK_ICD_FILENAMES to its lvp_icd file."
        )
    return device


@functools.cache
def _open(hardware: physical.PhysicalDevice, cuda_index: int | None) -> VulkanDevice | None:
    device = VulkanDevice(hardware, cuda_index)
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        if hardware.kind == "software" and not probes.runs_long_loops(device):
            return None
        offered = hardware.description.fragments
        usable = tuple(each for each in offered if probes.holds_sums_once(device, each))
    device.description = dataclasses.replace(device.description, fragments=usable)
    device.workarounds = physical.workarounds(device.description)
    return device
