"""Torch's storages and tensors over a device's memory. `data_ptr()` is what kernels address."""

from collections.abc import Sequence
from typing import Any

import torch

from slang_inductor.errors import TargetError
from slang_inductor.runtime.buffers import reach
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.interface import Block
from slang_inductor.runtime.planned.memory import SMALL_BYTES, Allocation
from slang_inductor.runtime.streamed.stream import LaunchStream

_storage_at: Any = torch._C._construct_storage_from_data_pointer
_bare_tensor = torch._C._acc.create_empty_tensor
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
"""ATen's CPU kernels for views and for `set_` touch no element, so they serve any device."""
set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed


class TensorMemory:
    def __init__(
        self, device: PlannedDevice, stream: LaunchStream, torch_device: torch.device
    ) -> None:
        self._device, self._torch_device = device, torch_device
        # Small tensors have blocks of their own, so a long-lived one never pins a large block.
        self._small, self._large = (device.new_pool(stream.drain, "tensors") for _ in range(2))
        self.peak = 0

    def storage(self, size: int) -> torch.UntypedStorage:
        if not size:
            return _storage_at(0, self._torch_device, 0)
        allocation = self.allocate(size)
        storage = _storage_at(allocation.address, self._torch_device, size)
        # Torch keeps a storage's Python object for as long as any tensor uses it.
        storage._allocation = allocation
        return storage

    def allocate(self, size: int) -> Allocation:
        return self._device.locked(self._allocate, size)

    def _allocate(self, size: int) -> Allocation:
        small, large = self._small, self._large
        own, other = (small, large) if size < SMALL_BYTES else (large, small)
        allocation = own.allocate(size)
        if small.allocated + large.allocated > self.peak:
            other.take_back()
            self.peak = max(self.peak, small.allocated + large.allocated)
        return allocation

    def empty(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        tensor = _bare_tensor((0,), dtype)
        storage = self.storage(reach(shape, strides) * dtype.itemsize)
        set_storage(CPU_KEY, tensor, storage, 0, shape, strides)
        return tensor

    def locate(self, address: int) -> tuple[Block, int]:
        for block in (*self._small.blocks, *self._large.blocks):
            if 0 <= address - block.address < block.size:
                return block, address - block.address
        raise TargetError(f"This tensor's memory was not allocated by {self._torch_device}.")

    @property
    def allocated(self) -> int:
        for pool in (self._small, self._large):
            self._device.exclusively(pool.take_back)
        return self._small.allocated + self._large.allocated

    @property
    def reserved(self) -> int:
        return self._small.reserved + self._large.reserved
