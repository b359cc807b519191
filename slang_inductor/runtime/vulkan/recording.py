"""Pipelines, and command buffers that run them on the arguments in a table."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from slang_inductor.runtime.vulkan import api
from slang_inductor.runtime.vulkan.api import NULL, ffi, lib, vk
from slang_inductor.runtime.vulkan.memory import Allocation
from slang_inductor.runtime.vulkan.queue import Commands, Queue, shader_barrier

_COMPUTE = lib.VK_SHADER_STAGE_COMPUTE_BIT
_GRID_WIDTH = 32768  # As in launch.slang.


def grid(groups: int) -> tuple[int, int, int]:
    return min(groups, _GRID_WIDTH), -(-groups // _GRID_WIDTH), 1


class Pipelines:
    """All share one layout: a push constant with the address of the kernel's arguments."""

    def __init__(self, device: Any, subgroup_size: int) -> None:
        self._device, self._subgroup_size = device, subgroup_size
        constants = [vk.VkPushConstantRange(stageFlags=_COMPUTE, size=8)]
        description = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=constants)
        self.layout = api.create(lib.vkCreatePipelineLayout, device, description)

    def create(self, spirv: bytes, whole_subgroups: bool) -> Any:
        code = vk.VkShaderModuleCreateInfo(codeSize=len(spirv), pCode=spirv)
        module = api.create(lib.vkCreateShaderModule, self._device, code)
        # The description copies the stage, but only the stage keeps its name alive.
        stage = vk.VkPipelineShaderStageCreateInfo(stage=_COMPUTE, module=module, pName="main")
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
            requiredSubgroupSize=self._subgroup_size
        )
        if whole_subgroups and self._subgroup_size > 1:
            stage.flags = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            api.chain(stage, size)
        description = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
        pipeline = ffi.new("VkPipeline*")
        try:
            create = lib.vkCreateComputePipelines
            api.check(create(self._device, NULL, 1, ffi.addressof(description), NULL, pipeline))
        finally:
            lib.vkDestroyShaderModule(self._device, module, NULL)
        return pipeline[0]


class Entry(NamedTuple):
    """One dispatch. Its offsets are into the table."""

    pipeline: Any
    after_barrier: bool
    arguments_offset: int
    groups: int | None
    grid_offset: int = 0
    """Where the grid is, if `groups` is None."""


class Recording:
    """Holds no address but its table's, so one serves every call, heap and size."""

    def __init__(
        self, queue: Queue, layout: Any, entries: Sequence[Entry], table: Allocation
    ) -> None:
        self._queue, self._layout, self._entries = queue, layout, entries
        self.table = table
        self.table_content = b""
        with queue.record() as self.commands:
            self._dispatch(self.commands.handle)
        self._timed: Commands | None = None

    def timed_by(self, stopwatch: "Stopwatch") -> Commands:
        """The timestamps share a command buffer with the dispatches, or its start would count."""
        if self._timed is None:
            with self._queue.record() as commands, stopwatch.around(commands.handle):
                self._dispatch(commands.handle)
            self._timed = commands
        return self._timed

    def _dispatch(self, handle: Any) -> None:
        table = self.table
        for entry in self._entries:
            if entry.after_barrier:
                shader_barrier(handle)
            lib.vkCmdBindPipeline(handle, lib.VK_PIPELINE_BIND_POINT_COMPUTE, entry.pipeline)
            arguments = ffi.new("uint64_t*", table.address + entry.arguments_offset)
            lib.vkCmdPushConstants(handle, self._layout, _COMPUTE, 0, 8, arguments)
            if entry.groups is None:
                offset = table.part.start + entry.grid_offset
                lib.vkCmdDispatchIndirect(handle, table.block.buffer, offset)
            else:
                lib.vkCmdDispatch(handle, *grid(entry.groups))


class Stopwatch:
    def __init__(self, device: Any, tick_seconds: float) -> None:
        self._device, self._tick_seconds = device, tick_seconds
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
        """The submit must have run."""
        ticks = ffi.new("uint64_t[2]")
        flags = lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT
        api.check(lib.vkGetQueryPoolResults(self._device, self._pool, 0, 2, 16, ticks, 8, flags))
        return float(ticks[1] - ticks[0]) * self._tick_seconds
