"""A Vulkan device's one queue: its command buffers and submits."""

import contextlib
import itertools
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from slang_inductor.runtime.planned.interface import Block, Copy, Entry, Queue
from slang_inductor.runtime.vulkan import api
from slang_inductor.runtime.vulkan.api import NULL, ffi, lib, vk
from slang_inductor.runtime.vulkan.commands import EVERYTHING, Timestamps, copy, dispatch

# Short enough that Ctrl-C is seen.
_WAIT_NANOSECONDS = 100_000_000


def timeline_semaphore(device: Any, exportable: bool) -> Any:
    kind = vk.VkSemaphoreTypeCreateInfo(semaphoreType=lib.VK_SEMAPHORE_TYPE_TIMELINE)
    export = vk.VkExportSemaphoreCreateInfo(
        handleTypes=lib.VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT
    )
    description = vk.VkSemaphoreCreateInfo()
    api.chain(description, kind, export if exportable else None)
    return api.create(lib.vkCreateSemaphore, device, description)


class CommandBuffer:
    """A command buffer, which is freed once it is dropped and has run."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class VulkanQueue(Queue):
    """The semaphore `done` holds the number of the last submit that has run."""

    def __init__(
        self, device: Any, family: int, layout: Any, exportable: bool, polls: bool
    ) -> None:
        """`layout` is the one that all pipelines share. Polling would slow a software device."""
        super().__init__()
        self._device, self._layout, self._polls = device, layout, polls
        handle = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(device, family, 0, handle)
        self._handle = handle[0]
        description = vk.VkCommandPoolCreateInfo(queueFamilyIndex=family)
        self._pool = api.create(lib.vkCreateCommandPool, device, description)
        self.done = timeline_semaphore(device, exportable)
        # Each number is drawn once, even if an interrupt hides whether its submit happened.
        self._numbers = itertools.count(1)
        self._recorded: dict[weakref.ref[CommandBuffer], Any] = {}
        self._dropped: list[weakref.ref[CommandBuffer]] = []

        self._values = ffi.new("uint64_t[2]")
        self._semaphores = ffi.new("VkSemaphore[2]", [NULL, self.done])
        self._stage = ffi.new("VkPipelineStageFlags*", EVERYTHING)
        self._timeline = vk.VkTimelineSemaphoreSubmitInfo(signalSemaphoreValueCount=1)
        self._timeline.pWaitSemaphoreValues = self._values
        self._timeline.pSignalSemaphoreValues = self._values + 1
        self._submit = vk.VkSubmitInfo(signalSemaphoreCount=1)
        self._submit.pWaitSemaphores = self._semaphores
        self._submit.pSignalSemaphores = self._semaphores + 1
        self._submit.pWaitDstStageMask = self._stage
        api.chain(self._submit, self._timeline)

    @contextlib.contextmanager
    def record(self) -> Iterator[CommandBuffer]:
        handle = ffi.new("VkCommandBuffer*")
        wanted = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        self._check(lib.vkAllocateCommandBuffers(self._device, ffi.addressof(wanted), handle))
        commands = CommandBuffer(handle[0])
        self._recorded[weakref.ref(commands, self._dropped.append)] = commands.handle
        begin = vk.VkCommandBufferBeginInfo(flags=lib.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        self._check(lib.vkBeginCommandBuffer(commands.handle, ffi.addressof(begin)))
        yield commands
        self._check(lib.vkEndCommandBuffer(commands.handle))

    def record_copies(self, copies: Sequence[Copy]) -> CommandBuffer:
        with self.record() as commands:
            copy(commands.handle, copies)
        return commands

    def record_dispatches(
        self,
        entries: Sequence[Entry],
        table: Block,
        start: int,
        stopwatch: Timestamps | None = None,
    ) -> CommandBuffer:
        with (
            self.record() as commands,
            stopwatch.around(commands.handle) if stopwatch else contextlib.nullcontext(),
        ):
            dispatch(commands.handle, self._layout, entries, table, start)
        return commands

    def recover(self) -> None:
        self._check(lib.VK_SUCCESS)
        super().recover()

    def submit(self, commands: Sequence[CommandBuffer], after: tuple[Any, int] | None) -> int:
        """`after` is a semaphore and the value that it must reach first. Returns the number."""
        submit = self._submit
        submit.waitSemaphoreCount = self._timeline.waitSemaphoreValueCount = int(after is not None)
        if after is not None:
            self._semaphores[0], self._values[0] = after
        self._values[1] = number = next(self._numbers)
        submit.pCommandBuffers = handles = ffi.new(
            "VkCommandBuffer[]", [c.handle for c in commands]
        )
        submit.commandBufferCount = len(handles)
        self._check(lib.vkQueueSubmit(self._handle, 1, ffi.addressof(submit), NULL))
        self.submitted = number
        return number

    def completed(self) -> int:
        value = ffi.new("uint64_t*")
        self._check(lib.vkGetSemaphoreCounterValue(self._device, self.done, value))
        return int(value[0])

    def wait(self, number: int) -> None:
        end = time.perf_counter() + self.polling_seconds
        while self._polls and self.completed() < number and time.perf_counter() < end:
            pass
        semaphores, values = ffi.new("VkSemaphore*", self.done), ffi.new("uint64_t*", number)
        fields = [lib.VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, NULL, 0, 1, semaphores, values]
        wanted = ffi.new("VkSemaphoreWaitInfo*", fields)
        while result := lib.vkWaitSemaphores(self._device, wanted, _WAIT_NANOSECONDS):
            self._check(result)

    def retire(self) -> None:
        self._check(lib.VK_SUCCESS)
        while self._dropped:
            handle = self._recorded.pop(self._dropped.pop())
            self.afterwards(lambda handle=handle: self._free(handle))  # type: ignore[misc]
        super().retire()

    def _free(self, handle: Any) -> None:
        lib.vkFreeCommandBuffers(self._device, self._pool, 1, [handle])

    def _check(self, result: int) -> None:
        try:
            api.check(lib.VK_ERROR_DEVICE_LOST if self.lost else result)
        except api.DeviceLost as error:
            self.lost = api.DeviceLost(*error.args)
            raise
