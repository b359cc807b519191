"""What goes into a command buffer: barriers, copies, dispatches and timestamps."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from slang_inductor.runtime.planned.interface import Block, Copy, Entry, Stopwatch
from slang_inductor.runtime.vulkan import api
from slang_inductor.runtime.vulkan.api import NULL, ffi, lib, vk
from slang_inductor.runtime.vulkan.memory import VulkanBlock

_COMPUTE = lib.VK_SHADER_STAGE_COMPUTE_BIT
_SHADER = lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
EVERYTHING = lib.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT
_ANY_ACCESS = lib.VK_ACCESS_MEMORY_READ_BIT | lib.VK_ACCESS_MEMORY_WRITE_BIT
_AFTER_SHADER = vk.VkMemoryBarrier(
    srcAccessMask=lib.VK_ACCESS_SHADER_WRITE_BIT,
    dstAccessMask=lib.VK_ACCESS_SHADER_READ_BIT | lib.VK_ACCESS_SHADER_WRITE_BIT,
)
_AFTER_ANYTHING = vk.VkMemoryBarrier(
    srcAccessMask=lib.VK_ACCESS_MEMORY_WRITE_BIT, dstAccessMask=_ANY_ACCESS
)


def _shader_barrier(commands: Any) -> None:
    memory = ffi.addressof(_AFTER_SHADER)
    lib.vkCmdPipelineBarrier(commands, _SHADER, _SHADER, 0, 1, memory, 0, NULL, 0, NULL)


def _full_barrier(commands: Any) -> None:
    """Also orders against other submits, and makes writes visible to the host."""
    later, memory = EVERYTHING | lib.VK_PIPELINE_STAGE_HOST_BIT, ffi.addressof(_AFTER_ANYTHING)
    lib.vkCmdPipelineBarrier(commands, EVERYTHING, later, 0, 1, memory, 0, NULL, 0, NULL)


def copy(commands: Any, copies: Sequence[Copy]) -> None:
    _full_barrier(commands)
    for blocks, group in itertools.groupby(copies, lambda each: (each.source, each.target)):
        regions = ffi.new("VkBufferCopy[]", [each[2:] for each in group])
        lib.vkCmdCopyBuffer(commands, *map(_buffer, blocks), len(regions), regions)
    if copies:
        _full_barrier(commands)


def dispatch(
    commands: Any, layout: Any, entries: Sequence[Entry], table: Block, start: int
) -> None:
    for entry in entries:
        if entry.after_barrier:
            _shader_barrier(commands)
        lib.vkCmdBindPipeline(commands, lib.VK_PIPELINE_BIND_POINT_COMPUTE, entry.pipeline)
        arguments = ffi.new("uint64_t*", table.address + start + entry.arguments_offset)
        lib.vkCmdPushConstants(commands, layout, _COMPUTE, 0, 8, arguments)
        if entry.grid is None:
            lib.vkCmdDispatchIndirect(commands, _buffer(table), start + entry.grid_offset)
        else:
            lib.vkCmdDispatch(commands, *entry.grid)


def _buffer(block: Block) -> Any:
    assert isinstance(block, VulkanBlock)
    return block.buffer


class Timestamps(Stopwatch):
    def __init__(self, device: Any, tick_seconds: float, valid_bits: int) -> None:
        self._device, self._tick_seconds, self._period = device, tick_seconds, 2**valid_bits
        description = vk.VkQueryPoolCreateInfo(queryType=lib.VK_QUERY_TYPE_TIMESTAMP, queryCount=2)
        self._pool = api.create(lib.vkCreateQueryPool, device, description)

    @contextlib.contextmanager
    def around(self, commands: Any) -> Iterator[None]:
        stage = lib.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        lib.vkCmdResetQueryPool(commands, self._pool, 0, 2)
        lib.vkCmdWriteTimestamp(commands, stage, self._pool, 0)
        yield
        lib.vkCmdWriteTimestamp(commands, stage, self._pool, 1)

    def seconds(self) -> float:
        ticks = ffi.new("uint64_t[2]")
        flags = lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT
        api.check(lib.vkGetQueryPoolResults(self._device, self._pool, 0, 2, 16, ticks, 8, flags))
        # A counter of 36 bits starts again from zero about once in an hour.
        return float((ticks[1] - ticks[0]) % self._period) * self._tick_seconds
