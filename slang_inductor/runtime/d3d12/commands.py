"""What goes into a command list: barriers, copies, dispatches and timestamps.

Any kernel may reach any buffer. So between lists all buffers are in the state for kernels, or in
the common one, which Direct3D leaves by itself. A list's last barriers order it before the next.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, Self

from slang_inductor.runtime.d3d12 import api
from slang_inductor.runtime.d3d12.api import ComObject
from slang_inductor.runtime.d3d12.memory import DESCRIPTORS, Descriptors, mapped, new_buffer
from slang_inductor.runtime.planned.interface import Block, Copy, Entry, Stopwatch
from slang_inductor.toolchain.windows import system

_GRID_BYTES = 12
_ARGUMENTS, _MEMORY = range(2)  # The root signature's parameters.
_WHOLE_RESOURCE = 0xFFFFFFFF
_ROOT_SIGNATURE_1_0 = 1
_FOR_KERNELS = api.RESOURCE_STATE_UNORDERED_ACCESS


class Timer(Stopwatch):
    def __init__(self, device: ComObject, ticks_in_a_second: int) -> None:
        wanted = api.new("QUERY_HEAP_DESC", Type=api.QUERY_HEAP_TYPE_TIMESTAMP, Count=2)
        self._queries = device.create("CreateQueryHeap", "ID3D12QueryHeap", wanted)
        self._buffer, self._frequency = new_buffer(device, 16, on_host=True), ticks_in_a_second
        self._ticks = (ctypes.c_uint64 * 2).from_address(mapped(self._buffer))

    def start(self, commands: ComObject) -> None:
        commands.call("EndQuery", self._queries, api.QUERY_TYPE_TIMESTAMP, 0)

    def stop(self, commands: ComObject) -> None:
        kind = api.QUERY_TYPE_TIMESTAMP
        commands.call("EndQuery", self._queries, kind, 1)
        with _States(commands) as states:
            states.move(self._buffer, api.RESOURCE_STATE_COPY_DEST)
            commands.call("ResolveQueryData", self._queries, kind, 0, 2, self._buffer, 0)

    def seconds(self) -> float:
        return float(self._ticks[1] - self._ticks[0]) / self._frequency


def _await_kernels(commands: ComObject) -> None:
    barrier = api.new("RESOURCE_BARRIER", Type=api.RESOURCE_BARRIER_TYPE_UAV)
    commands.call("ResourceBarrier", 1, barrier)


class _States:
    """Moves buffers out of the state for kernels, and back when its block ends."""

    def __init__(self, commands: ComObject) -> None:
        self._commands, self._known = commands, dict[ComObject, int]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for buffer in self._known:
            self.move(buffer, _FOR_KERNELS)

    def move(self, buffer: ComObject, state: int) -> None:
        before, self._known[buffer] = self._known.get(buffer, _FOR_KERNELS), state
        if before != state:
            barrier = api.new(
                "RESOURCE_BARRIER",
                Type=api.RESOURCE_BARRIER_TYPE_TRANSITION,
                pResource=buffer.address,
                Subresource=_WHOLE_RESOURCE,
                StateBefore=before,
                StateAfter=state,
            )
            self._commands.call("ResourceBarrier", 1, barrier)

    def copy(self, source: ComObject, start: int, target: ComObject, at: int, size: int) -> None:
        self.move(source, api.RESOURCE_STATE_COPY_SOURCE)
        self.move(target, api.RESOURCE_STATE_COPY_DEST)
        self._commands.call("CopyBufferRegion", target, at, source, start, size)


def _root_signature(device: ComObject) -> ComObject:
    """Two constants with the address of a kernel's arguments, and a table of all memory."""
    views = api.new("DESCRIPTOR_RANGE", RangeType=api.DESCRIPTOR_RANGE_TYPE_UAV)
    views.NumDescriptors = DESCRIPTORS
    constants = api.new("ROOT_PARAMETER/constants", Num32BitValues=2)
    constants.ParameterType = api.ROOT_PARAMETER_TYPE_32BIT_CONSTANTS
    table = api.new("ROOT_PARAMETER/table", ParameterType=api.ROOT_PARAMETER_TYPE_DESCRIPTOR_TABLE)
    table.NumDescriptorRanges, table.pDescriptorRanges = 1, ctypes.addressof(views)
    both = ctypes.create_string_buffer(bytes(constants) + bytes(table))
    wanted = api.new("ROOT_SIGNATURE_DESC", NumParameters=2, pParameters=ctypes.addressof(both))
    serialize, made = system().export("d3d12", "D3D12SerializeRootSignature"), ctypes.c_uint64()
    assert serialize
    api.check(api.call(serialize, wanted, _ROOT_SIGNATURE_1_0, made, None), "root signature")
    blob = ComObject("ID3D10Blob", made.value)
    content = blob.call("GetBufferPointer"), blob.call("GetBufferSize")
    return device.create("CreateRootSignature", "ID3D12RootSignature", 0, *content)


class ListWriter:
    """Its methods return what the list uses, which must live as long as the list."""

    def __init__(self, device: ComObject, descriptors: Descriptors) -> None:
        self._device, self._descriptors = device, descriptors
        self.root_signature = _root_signature(device)
        grid = api.new("INDIRECT_ARGUMENT_DESC", Type=api.INDIRECT_ARGUMENT_TYPE_DISPATCH)
        wanted = api.new("COMMAND_SIGNATURE_DESC", ByteStride=_GRID_BYTES, NumArgumentDescs=1)
        wanted.pArgumentDescs = ctypes.addressof(grid)
        self._indirect = device.create(
            "CreateCommandSignature", "ID3D12CommandSignature", wanted, None
        )
        self._spare_bytes = 1 << 16
        self._spare = new_buffer(device, self._spare_bytes, on_host=False)

    def _spare_of(self, size: int) -> ComObject:
        """A whole buffer has one state. So what needs two at once is copied to this one."""
        if size > self._spare_bytes:
            self._spare = new_buffer(self._device, 2 * size, on_host=False)
            self._spare_bytes = 2 * size
        return self._spare

    def copy(self, commands: ComObject, copies: Sequence[Copy]) -> list[ComObject]:
        used = []
        with _States(commands) as states:
            for source, target, start, at, size in copies:
                buffer = _buffer(source)
                if source is target:
                    used.append(spare := self._spare_of(size))
                    states.copy(buffer, start, spare, 0, size)
                    buffer, start = spare, 0
                states.copy(buffer, start, _buffer(target), at, size)
        return used

    def dispatch(
        self,
        commands: ComObject,
        entries: Sequence[Entry],
        table: Block,
        start: int,
        timer: Timer | None,
    ) -> list[ComObject]:
        ends = [each.grid_offset + _GRID_BYTES for each in entries if each.grid is None]
        grids = self._spare_of(max(ends, default=0))
        commands.call("SetDescriptorHeaps", 1, ctypes.c_uint64(self._descriptors.heap.address))
        commands.call("SetComputeRootSignature", self.root_signature)
        commands.call("SetComputeRootDescriptorTable", _MEMORY, self._descriptors.table)
        with _States(commands) as states:
            if ends:
                states.copy(_buffer(table), start, grids, 0, max(ends))
                states.move(_buffer(table), _FOR_KERNELS)
                states.move(grids, api.RESOURCE_STATE_INDIRECT_ARGUMENT)
            if timer:
                timer.start(commands)
            for entry in entries:
                self._launch(commands, entry, table.address + start, grids)
            _await_kernels(commands)
            if timer:
                timer.stop(commands)
        return [grids]

    def _launch(self, commands: ComObject, entry: Entry, table: int, grids: ComObject) -> None:
        if entry.after_barrier:
            _await_kernels(commands)
        address = struct.pack("Q", table + entry.arguments_offset)
        commands.call("SetPipelineState", entry.pipeline)
        commands.call("SetComputeRoot32BitConstants", _ARGUMENTS, 2, address, 0)
        if entry.grid is None:
            commands.call("ExecuteIndirect", self._indirect, 1, grids, entry.grid_offset, 0, 0)
        else:
            commands.call("Dispatch", *entry.grid)


def _buffer(block: Any) -> ComObject:
    buffer: ComObject = block.buffer
    return buffer
