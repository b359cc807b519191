"""Buffers, and the table of descriptors through which kernels reach them.

Shader Model 6.0 has no pointers. So an address names a descriptor in its high bits, and a byte in
its low 32. `shaders/bound.slang` takes it apart.
"""

import ctypes

import torch

from slang_inductor.runtime.d3d12 import api
from slang_inductor.runtime.d3d12.api import ComObject
from slang_inductor.runtime.planned.interface import Block

DESCRIPTORS = 4096
# A block starts halfway to the next, since a buffer's first element may lie before its block.
_DESCRIPTOR_SHIFT = 40
_R32_TYPELESS = 39


def new_buffer(device: ComObject, size: int, on_host: bool) -> ComObject:
    """Kernels cannot write to Direct3D's heaps for uploads and readbacks, so ours is custom."""
    heap = api.new(
        "HEAP_PROPERTIES", Type=api.HEAP_TYPE_CUSTOM if on_host else api.HEAP_TYPE_DEFAULT
    )
    if on_host:
        heap.CPUPageProperty = api.CPU_PAGE_PROPERTY_WRITE_BACK
        heap.MemoryPoolPreference = api.MEMORY_POOL_L0
    shape = api.new(
        "RESOURCE_DESC",
        Dimension=api.RESOURCE_DIMENSION_BUFFER,
        Width=size,
        Layout=api.TEXTURE_LAYOUT_ROW_MAJOR,
        Flags=api.RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS,
        **dict.fromkeys(("Height", "DepthOrArraySize", "MipLevels", "Count"), 1),
    )
    state = api.RESOURCE_STATE_COMMON
    return device.create("CreateCommittedResource", "ID3D12Resource", heap, 0, shape, state, None)


def mapped(buffer: ComObject) -> int:
    buffer.checked("Map", 0, None, pointer := ctypes.c_uint64())
    return pointer.value


class Descriptors:
    """The first stays empty, for the address 0. None may change while work is in flight."""

    def __init__(self, device: ComObject) -> None:
        kind, flags = api.DESCRIPTOR_HEAP_TYPE_CBV_SRV_UAV, api.DESCRIPTOR_HEAP_FLAG_SHADER_VISIBLE
        wanted = api.new("DESCRIPTOR_HEAP_DESC", Type=kind, NumDescriptors=DESCRIPTORS, Flags=flags)
        self.heap = device.create("CreateDescriptorHeap", "ID3D12DescriptorHeap", wanted)
        self.table = self.heap.number("GetGPUDescriptorHandleForHeapStart")
        self._first = self.heap.number("GetCPUDescriptorHandleForHeapStart")
        self._stride = device.call("GetDescriptorHandleIncrementSize", kind) & 0xFFFFFFFF
        self._device, self._free = device, [*range(DESCRIPTORS - 1, 0, -1)]
        self._write(0, None, 0)

    def add(self, buffer: ComObject, size: int) -> int:
        if not self._free:
            raise torch.OutOfMemoryError(f"All {DESCRIPTORS} descriptors are in use.")
        self._write(number := self._free.pop(), buffer, size)
        return number

    def remove(self, number: int) -> None:
        self._write(number, None, 0)
        self._free.append(number)

    def _write(self, number: int, buffer: ComObject | None, size: int) -> None:
        view = api.new(
            "UNORDERED_ACCESS_VIEW_DESC",
            Format=_R32_TYPELESS,
            ViewDimension=api.UAV_DIMENSION_BUFFER,
            NumElements=size // 4,
            Flags=api.BUFFER_UAV_FLAG_RAW,
        )
        place = self._first + number * self._stride
        self._device.call("CreateUnorderedAccessView", buffer, None, view, place)


class Direct3DBlock(Block):
    def __init__(
        self, device: ComObject, descriptors: Descriptors, size: int, on_host: bool
    ) -> None:
        super().__init__(size)
        self.buffer, self._descriptors = new_buffer(device, size, on_host), descriptors
        self.pointer = mapped(self.buffer) if on_host else 0
        self._number = descriptors.add(self.buffer, size)
        self.address = 2 * self._number + 1 << _DESCRIPTOR_SHIFT - 1

    def destroy(self) -> None:
        self._descriptors.remove(self._number)
        self.buffer.release()
