"""An adapter, opened for the tensors of the CPU or of one CUDA device."""

import ctypes
import dataclasses

import torch

from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import TargetError, UnsupportedError
from slang_inductor.runtime.d3d12 import adapters, api
from slang_inductor.runtime.d3d12.api import ComObject
from slang_inductor.runtime.d3d12.commands import ListWriter, Timer
from slang_inductor.runtime.d3d12.memory import Descriptors, Direct3DBlock
from slang_inductor.runtime.d3d12.queue import Direct3DQueue
from slang_inductor.runtime.planned import opening
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.interface import MemoryUse
from slang_inductor.runtime.planned.sides import HostSide
from slang_inductor.runtime.planned.through_host import ThroughHostSide
from slang_inductor.toolchain import dxil


class Direct3DDevice(PlannedDevice):
    api = "Direct3D"
    may_reorder_doubles = True
    queue: Direct3DQueue

    def __init__(self, adapter: adapters.DisplayAdapter, cuda_index: int | None) -> None:
        self.adapter, self.name = adapter, str(adapter)
        if (handle := adapters.create_device(adapter.handle)) is None:
            raise TargetError(f"Direct3D could not open {adapter}. Update its driver.")
        self.handle, self._descriptors = handle, Descriptors(handle)
        self._writer = ListWriter(handle, self._descriptors)
        queue = Direct3DQueue(handle, self._writer, polls=adapter.kind != "software")
        side = HostSide(queue)
        if cuda_index is not None:
            side = ThroughHostSide(queue, torch.device("cuda", cuda_index))
        shares_memory = adapter.is_shared and side.is_host
        description = dataclasses.replace(adapter.description, shares_memory=shares_memory)
        super().__init__(description, queue, side, adapter.allocation_limit, reads_staging=True)

    def _allocate_block(self, use: MemoryUse, size: int) -> Direct3DBlock:
        self.queue.wait(self.queue.submitted)  # A descriptor is about to change.
        on_host = use == "staging" or (use == "heaps" and self.description.shares_memory)
        return Direct3DBlock(self.handle, self._descriptors, size, on_host)

    def _new_stopwatch(self) -> Timer:
        return self.queue.new_timer()

    def _load(self, shader: Shader, binary: bytes) -> ComObject:
        if dxil.uses_doubles(binary) and not self.description.has_float64:
            raise UnsupportedError(
                f"Kernel {shader.name} needs float64, which {self.name} lacks. Use 32-bit numbers "
                "there."
            )
        return self.create_pipeline(binary, whole_subgroups=False)

    def create_pipeline(self, binary: bytes, whole_subgroups: bool) -> ComObject:
        wanted = api.new(
            "COMPUTE_PIPELINE_STATE_DESC",
            pRootSignature=self._writer.root_signature.address,
            pShaderBytecode=ctypes.cast(ctypes.c_char_p(binary), ctypes.c_void_p).value or 0,
            BytecodeLength=len(binary),
        )
        return self.handle.create("CreateComputePipelineState", "ID3D12PipelineState", wanted)


def open_direct3d(cuda_index: int | None, choice: str | None) -> PlannedDevice:
    with opening.lock:
        adapter = adapters.choose(adapters.listed(), choice)
        return opening.probed(Direct3DDevice, adapter, cuda_index)


def open_unprobed(choice: str | None) -> PlannedDevice:
    with opening.lock:
        return opening.unprobed(Direct3DDevice, adapters.choose(adapters.listed(), choice), None)
