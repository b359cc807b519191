"""Vulkan's memory: which kind serves each use, and one allocation of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from slang_inductor.errors import TargetError
from slang_inductor.runtime.planned.interface import Block
from slang_inductor.runtime.vulkan import api
from slang_inductor.runtime.vulkan.api import NULL, ffi, lib, vk
from slang_inductor.runtime.vulkan.physical import PhysicalDevice

LOCAL = lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
VISIBLE = lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
MAPPED = VISIBLE | lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED = lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_EXPORT = lib.VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT
_USAGE = (
    lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | lib.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)


class MemoryKinds(NamedTuple):
    """For each `MemoryUse`, the properties that will do, best first."""

    heaps: tuple[int, ...]
    staging: tuple[int, ...]
    results: tuple[int, ...]
    tensors: tuple[int, ...] = (LOCAL,)

    @property
    def is_shared(self) -> bool:
        return bool(self.heaps[0] & VISIBLE)


def _offered(hardware: PhysicalDevice) -> Any:
    offered = ffi.new("VkPhysicalDeviceMemoryProperties*")
    lib.vkGetPhysicalDeviceMemoryProperties(hardware.handle, offered)
    return offered


def kinds_of(hardware: PhysicalDevice) -> MemoryKinds:
    offered = _offered(hardware)
    types = offered.memoryTypes[0 : offered.memoryTypeCount]
    return kinds_among([each.propertyFlags for each in types], hardware.unified)


def kinds_among(types: list[int], unified: bool) -> MemoryKinds:
    """The host reads memory that it does not cache at a small part of its speed.

    AMD's APUs do not call their cached memory local, though it lies in the same chips. Meteor
    Lake's is not coherent, so ATen cannot work in it, and results come through it.
    """
    fast = MAPPED | CACHED
    if not any(each & fast == fast for each in types):
        return MemoryKinds((LOCAL,), (MAPPED,), (VISIBLE | CACHED, MAPPED))
    return MemoryKinds((LOCAL | fast, fast) if unified else (LOCAL,), (fast,), (fast,))


class VulkanBlock(Block):
    """With one buffer over all of it."""

    def __init__(
        self,
        hardware: PhysicalDevice,
        device: Any,
        size: int,
        flags: tuple[int, ...],
        exported: bool = False,
    ) -> None:
        """`flags` are the memory properties that will do, best first."""
        super().__init__(size)
        self.unmap: Callable[[], None] = lambda: None
        self._device, self.memory = device, NULL
        description = vk.VkBufferCreateInfo(size=size, usage=_USAGE)
        external = vk.VkExternalMemoryBufferCreateInfo(handleTypes=_EXPORT)
        api.chain(description, external if exported else None)
        self.buffer = api.create(lib.vkCreateBuffer, device, description)
        try:
            self._bind(hardware, flags, exported)
        except BaseException:
            self.destroy()
            raise

    def _bind(self, hardware: PhysicalDevice, flags: tuple[int, ...], exported: bool) -> None:
        device, needs = self._device, ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(device, self.buffer, needs)
        offered = _offered(hardware)
        fitting = [
            (at, wanted)
            for wanted in flags
            for at in range(offered.memoryTypeCount)
            if needs.memoryTypeBits >> at & 1
            and offered.memoryTypes[at].propertyFlags & wanted == wanted
        ]
        if not fitting:
            raise TargetError(f"{hardware} has no memory of the kind that kernels need.")
        kind, properties = fitting[0]
        if needs.size > offered.memoryHeaps[offered.memoryTypes[kind].heapIndex].size:
            api.check(lib.VK_ERROR_OUT_OF_DEVICE_MEMORY)

        self.memory_size = needs.size
        description = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
        addressable = vk.VkMemoryAllocateFlagsInfo(flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        export = vk.VkExportMemoryAllocateInfo(handleTypes=_EXPORT)
        api.chain(description, addressable, export if exported else None)
        self.memory = api.create(lib.vkAllocateMemory, device, description)
        api.check(lib.vkBindBufferMemory(device, self.buffer, self.memory, 0))
        query = vk.VkBufferDeviceAddressInfo(buffer=self.buffer)
        self.address = lib.vkGetBufferDeviceAddress(device, ffi.addressof(query))
        self._is_coherent = properties & MAPPED != VISIBLE
        if properties & VISIBLE:
            pointer = ffi.new("void**")
            api.check(lib.vkMapMemory(device, self.memory, 0, self.size, 0, pointer))
            self.pointer = int(ffi.cast("uintptr_t", pointer[0]))

    def refresh(self, part: range) -> None:
        """Parts are aligned to 256 bytes, which is the most that a device may ask."""
        if not self._is_coherent:
            stale = vk.VkMappedMemoryRange(memory=self.memory, offset=part.start, size=len(part))
            api.check(lib.vkInvalidateMappedMemoryRanges(self._device, 1, ffi.addressof(stale)))

    def destroy(self) -> None:
        self.unmap()
        lib.vkDestroyBuffer(self._device, self.buffer, NULL)
        lib.vkFreeMemory(self._device, self.memory, NULL)
