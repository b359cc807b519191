"""Vulkan memory: a few large blocks, and allocations within them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from slang_inductor.errors import TargetError
from slang_inductor.planning.intervals import Intervals
from slang_inductor.runtime.vulkan import api
from slang_inductor.runtime.vulkan.adapters import Adapter
from slang_inductor.runtime.vulkan.api import NULL, ffi, lib, vk

ALIGNMENT = 256
_SMALLEST_BLOCK = 2 << 20
_LARGEST_SPARE = 256 << 20

LOCAL = lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
MAPPED = lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED = lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_EXPORT = lib.VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT
_USAGE = (
    lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | lib.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def rounded(size: int, steps: int) -> int:
    """Rounds up to one of `steps` sizes in each octave, so that near sizes become one."""
    return aligned(size + -size % max((1 << size.bit_length()) // (2 * steps), 1))


class Block:
    """One allocation of the driver's, with a buffer over all of it.

    Kernels reach it at `address`. Torch's side reaches it at `pointer`, unless that is 0.
    """

    def __init__(
        self,
        adapter: Adapter,
        device: Any,
        size: int,
        flags: tuple[int, ...],
        exported: bool = False,
    ) -> None:
        """`flags` are the memory properties that will do, best first."""
        self.size, self.pointer = size, 0
        self.unmap: Callable[[], None] = lambda: None
        self.free = Intervals()
        self.free.add(range(size))
        self._device, self.memory = device, NULL
        description = vk.VkBufferCreateInfo(size=size, usage=_USAGE)
        external = vk.VkExternalMemoryBufferCreateInfo(handleTypes=_EXPORT)
        api.chain(description, *[external] * exported)
        self.buffer = api.create(lib.vkCreateBuffer, device, description)
        try:
            self._bind(adapter, flags, exported)
        except BaseException:
            self.destroy()
            raise

    def _bind(self, adapter: Adapter, flags: tuple[int, ...], exported: bool) -> None:
        device, needs = self._device, ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(device, self.buffer, needs)
        offered = ffi.new("VkPhysicalDeviceMemoryProperties*")
        lib.vkGetPhysicalDeviceMemoryProperties(adapter.handle, offered)
        fitting = [
            (at, wanted)
            for wanted in flags
            for at in range(offered.memoryTypeCount)
            if needs.memoryTypeBits >> at & 1
            and offered.memoryTypes[at].propertyFlags & wanted == wanted
        ]
        if not fitting:
            raise TargetError(f"{adapter} has no memory of the kind that kernels need.")
        kind, properties = fitting[0]
        if needs.size > offered.memoryHeaps[offered.memoryTypes[kind].heapIndex].size:
            api.check(lib.VK_ERROR_OUT_OF_DEVICE_MEMORY)

        self.memory_size = needs.size
        description = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
        addressable = vk.VkMemoryAllocateFlagsInfo(flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        export = vk.VkExportMemoryAllocateInfo(handleTypes=_EXPORT)
        api.chain(description, addressable, *[export] * exported)
        self.memory = api.create(lib.vkAllocateMemory, device, description)
        api.check(lib.vkBindBufferMemory(device, self.buffer, self.memory, 0))
        query = vk.VkBufferDeviceAddressInfo(buffer=self.buffer)
        self.address: int = lib.vkGetBufferDeviceAddress(device, ffi.addressof(query))
        if properties & MAPPED:
            pointer = ffi.new("void**")
            api.check(lib.vkMapMemory(device, self.memory, 0, self.size, 0, pointer))
            self.pointer = int(ffi.cast("uintptr_t", pointer[0]))

    @property
    def idle(self) -> bool:
        return list(self.free) == [range(self.size)]

    def destroy(self) -> None:
        self.unmap()
        lib.vkDestroyBuffer(self._device, self.buffer, NULL)
        lib.vkFreeMemory(self._device, self.memory, NULL)


class Allocation:
    """Goes back to its pool when dropped. Later submits are ordered after those that used it."""

    __slots__ = ("__weakref__", "address", "block", "part", "pointer")

    def __init__(self, block: Block, part: range) -> None:
        self.block, self.part = block, part
        self.address = block.address + part.start
        self.pointer = block.pointer and block.pointer + part.start


class Pool:
    def __init__(
        self, new_block: Callable[[int], Block], drain: Callable[[], None], limit: int
    ) -> None:
        """`drain` waits until no work uses any block. No block is larger than `limit`."""
        self.blocks: list[Block] = []
        self._new_block, self._drain, self._limit = new_block, drain, limit
        self._lent: dict[weakref.ref[Allocation], tuple[Block, range]] = {}
        self._returned: list[weakref.ref[Allocation]] = []

    @property
    def reserved(self) -> int:
        return sum(block.size for block in self.blocks)

    def allocate(self, size: int) -> Allocation:
        size = aligned(size or 1)
        self._take_back()
        gaps = [(block, gap) for block in self.blocks for gap in block.free if len(gap) >= size]
        block, gap = min(gaps, key=lambda each: len(each[1])) if gaps else self._grow(size)
        part = range(gap.start, gap.start + size)
        block.free.remove(part)
        allocation = Allocation(block, part)
        # It may be dropped on any thread at any time. This callback runs no Python, so unlike
        # `__del__` it cannot be interrupted.
        self._lent[weakref.ref(allocation, self._returned.append)] = block, part
        return allocation

    def recover(self) -> None:
        """Works out afresh what is free, from the allocations that are alive."""
        for block in self.blocks:
            block.free.add(range(block.size))
        for reference, (block, part) in list(self._lent.items()):
            if reference() is None:
                del self._lent[reference]
            else:
                block.free.remove(part)

    def trim(self) -> None:
        """Gives the idle blocks back to the driver."""
        self._take_back()
        self._release([block for block in self.blocks if block.idle])

    def _take_back(self) -> None:
        while self._returned:
            if lent := self._lent.pop(self._returned.pop(), None):
                block, part = lent
                block.free.add(part)

    def _grow(self, size: int) -> tuple[Block, range]:
        if size > self._limit:
            raise torch.OutOfMemoryError(
                f"A buffer needs {size:,} bytes, and this Vulkan device allocates at most "
                f"{self._limit:,} at once. Use smaller tensors."
            )
        # The new block replaces one that proved too small, so growing shapes leave no trail.
        outgrown = sorted((b for b in self.blocks if b.idle), key=lambda block: block.size)[-1:]
        self._release(outgrown)
        spare = min(max(self.reserved // 8, _SMALLEST_BLOCK), _LARGEST_SPARE)
        block = self._new_block(
            min(max(rounded(size, 8) if outgrown else size, aligned(spare)), self._limit)
        )
        self.blocks.append(block)
        return block, range(block.size)

    def _release(self, blocks: list[Block]) -> None:
        if blocks:
            self._drain()
        for block in blocks:
            self.blocks.remove(block)
            block.destroy()
