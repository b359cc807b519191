"""Vulkan behind the interface of `runtime/planned/`."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch

from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import TargetError, UnsupportedError
from slang_inductor.runtime.planned import opening
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.interface import MemoryUse
from slang_inductor.runtime.planned.sides import HostSide, Side
from slang_inductor.runtime.planned.through_host import ThroughHostSide
from slang_inductor.runtime.vulkan import api, memory, physical
from slang_inductor.runtime.vulkan.api import lib, vk
from slang_inductor.runtime.vulkan.commands import Timestamps
from slang_inductor.runtime.vulkan.pipelines import Pipelines
from slang_inductor.runtime.vulkan.queue import VulkanQueue
from slang_inductor.toolchain.shared_memory import shared_bytes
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
) -> tuple[Any, int, int]:
    """Returns the device, its queue's family, and the bits in that queue's timestamps."""
    families = api.listed(lib.vkGetPhysicalDeviceQueueFamilyProperties, hardware.handle)
    family = _queue_family(families)
    structs = physical.feature_structs(hardware.extensions)
    for _, part, names in structs:
        for name in names:
            setattr(part, name, name in hardware.features)
    wanted = {extension for extension, _ in physical.FEATURES.values()} & hardware.extensions
    wanted |= {"VK_KHR_portability_subset"} & hardware.extensions  # Vulkan requires that.
    queues = [vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])]
    description = vk.VkDeviceCreateInfo(
        pQueueCreateInfos=queues, ppEnabledExtensionNames=[*wanted, *more_extensions]
    )
    api.chain(description, *(each for each, _, _ in structs))
    device = api.create(lib.vkCreateDevice, hardware.handle, description)
    return device, family, families[family].timestampValidBits


class VulkanDevice(PlannedDevice):
    api = "Vulkan"

    def __init__(self, hardware: physical.PhysicalDevice, cuda_index: int | None) -> None:
        self.hardware, self.name = hardware, str(hardware)
        side: Side
        if cuda_index is None:
            queue = self._create_queue(())
            side = HostSide(queue)
        elif sys.platform == "win32":  # Sharing with CUDA takes file descriptors.
            queue = self._create_queue(())
            side = ThroughHostSide(queue, torch.device("cuda", cuda_index))
        else:
            from slang_inductor.runtime.vulkan import cuda_side

            queue = self._create_queue(cuda_side.EXTENSIONS)
            side = cuda_side.CudaSide(cuda_index, self.handle, queue)
        self._kinds = memory.kinds_of(hardware)
        shares_memory = side.asynchronous or (side.is_host and self._kinds.is_shared)
        description = dataclasses.replace(hardware.description, shares_memory=shares_memory)
        reads_staging = self._kinds.results == self._kinds.staging
        super().__init__(description, queue, side, hardware.allocation_limit, reads_staging)

    def _create_queue(self, interop_extensions: Sequence[str]) -> VulkanQueue:
        self.handle, family, self._timer_bits = _create_device(self.hardware, interop_extensions)
        self.pipelines = Pipelines(self.handle, self.hardware)
        layout, polls = self.pipelines.layout, self.hardware.kind != "software"
        return VulkanQueue(self.handle, family, layout, bool(interop_extensions), polls)

    def _allocate_block(self, use: MemoryUse, size: int) -> memory.VulkanBlock:
        exported = use == "heaps" and self.side.asynchronous
        return self._block(size, getattr(self._kinds, use), exported)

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
        if not self._timer_bits:
            raise TargetError(f"{self.name} has no timer, so its kernels cannot be timed or tuned.")
        return Timestamps(self.handle, self.hardware.tick_seconds, self._timer_bits)

    @property
    def reports_spills(self) -> bool:
        return self.hardware.reports_spills

    def spills(self, function: Any) -> int:
        return self.pipelines.spills(function)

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
        if (needed := shared_bytes(binary)) > self.hardware.shared_bytes:
            raise UnsupportedError(
                f"Kernel {shader.name} needs {needed:,} bytes of shared memory, and {self.name} "
                f"allows {self.hardware.shared_bytes:,}. Use smaller groupshared arrays."
            )
        described = self.description
        whole_subgroups = described.subgroup_size > 1 and described.is_whole_subgroups(
            shader.threads
        )
        return self.create_pipeline(binary, whole_subgroups)

    def create_pipeline(self, binary: bytes, whole_subgroups: bool) -> Any:
        return self.pipelines.create(binary, whole_subgroups)


def open_vulkan(cuda_index: int | None, choice: str | None) -> PlannedDevice:
    uuid = None
    if cuda_index is not None:
        from slang_inductor.runtime.vulkan.cuda_side import device_uuid

        uuid = device_uuid(cuda_index)
    with opening.lock:
        hardware = physical.choose(physical.listed(), choice, uuid)
        return opening.probed(VulkanDevice, hardware, cuda_index)


def open_unprobed(choice: str | None) -> PlannedDevice:
    with opening.lock:
        hardware = physical.choose(physical.listed(), choice, None)
        return opening.unprobed(VulkanDevice, hardware, None)
