"""A device's one queue: command buffers, submits, and what must wait until they have run."""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from slang_inductor.runtime.vulkan import api
from slang_inductor.runtime.vulkan.api import NULL, ffi, lib, vk

# Short enough that Ctrl-C is seen.
_WAIT_NANOSECONDS = 100_000_000

_SHADER = lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_EVERYTHING = lib.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT
_ANY_ACCESS = lib.VK_ACCESS_MEMORY_READ_BIT | lib.VK_ACCESS_MEMORY_WRITE_BIT
_AFTER_SHADER = vk.VkMemoryBarrier(
    srcAccessMask=lib.VK_ACCESS_SHADER_WRITE_BIT,
    dstAccessMask=lib.VK_ACCESS_SHADER_READ_BIT | lib.VK_ACCESS_SHADER_WRITE_BIT,
)
_AFTER_ANYTHING = vk.VkMemoryBarrier(
    srcAccessMask=lib.VK_ACCESS_MEMORY_WRITE_BIT, dstAccessMask=_ANY_ACCESS
)


def shader_barrier(commands: Any) -> None:
    memory = ffi.addressof(_AFTER_SHADER)
    lib.vkCmdPipelineBarrier(commands, _SHADER, _SHADER, 0, 1, memory, 0, NULL, 0, NULL)


def full_barrier(commands: Any) -> None:
    """Also orders against other submits, and makes writes visible to the host."""
    later, memory = _EVERYTHING | lib.VK_PIPELINE_STAGE_HOST_BIT, ffi.addressof(_AFTER_ANYTHING)
    lib.vkCmdPipelineBarrier(commands, _EVERYTHING, later, 0, 1, memory, 0, NULL, 0, NULL)


def timeline_semaphore(device: Any, exportable: bool) -> Any:
    kind = vk.VkSemaphoreTypeCreateInfo(semaphoreType=lib.VK_SEMAPHORE_TYPE_TIMELINE)
    export = vk.VkExportSemaphoreCreateInfo(
        handleTypes=lib.VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT
    )
    description = vk.VkSemaphoreCreateInfo()
    api.chain(description, kind, *[export] * exportable)
    return api.create(lib.vkCreateSemaphore, device, description)


class Commands:
    """A command buffer, which is freed once it is dropped and has run."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle


class Queue:
    """Submits have rising numbers. `done` has that of the last one to run. Not thread-safe."""

    def __init__(self, device: Any, family: int, exportable: bool) -> None:
        self._device = device
        handle = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(device, family, 0, handle)
        self._handle = handle[0]
        description = vk.VkCommandPoolCreateInfo(queueFamilyIndex=family)
        self._pool = api.create(lib.vkCreateCommandPool, device, description)
        self.done = timeline_semaphore(device, exportable)
        self.submitted = 0
        # Each number is drawn once, even if an interrupt hides whether its submit happened.
        self._numbers = itertools.count(1)
        self.lost: api.DeviceLost | None = None
        self._recorded: dict[weakref.ref[Commands], Any] = {}
        self._dropped: list[weakref.ref[Commands]] = []
        self._pending: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()

        self._values = ffi.new("uint64_t[2]")
        self._semaphores = ffi.new("VkSemaphore[2]", [NULL, self.done])
        self._stage = ffi.new("VkPipelineStageFlags*", _EVERYTHING)
        self._timeline = vk.VkTimelineSemaphoreSubmitInfo(signalSemaphoreValueCount=1)
        self._timeline.pWaitSemaphoreValues = self._values
        self._timeline.pSignalSemaphoreValues = self._values + 1
        self._submit = vk.VkSubmitInfo(signalSemaphoreCount=1)
        self._submit.pWaitSemaphores = self._semaphores
        self._submit.pSignalSemaphores = self._semaphores + 1
        self._submit.pWaitDstStageMask = self._stage
        api.chain(self._submit, self._timeline)

    @contextlib.contextmanager
    def record(self) -> Iterator[Commands]:
        handle = ffi.new("VkCommandBuffer*")
        wanted = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        self._check(lib.vkAllocateCommandBuffers(self._device, ffi.addressof(wanted), handle))
        commands = Commands(handle[0])
        self._recorded[weakref.ref(commands, self._dropped.append)] = commands.handle
        begin = vk.VkCommandBufferBeginInfo(flags=lib.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        self._check(lib.vkBeginCommandBuffer(commands.handle, ffi.addressof(begin)))
        yield commands
        self._check(lib.vkEndCommandBuffer(commands.handle))

    def submit(self, commands: Sequence[Commands], after: tuple[Any, int] | None) -> int:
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

    def recover(self) -> None:
        """Waits for all work, counted or not: a submit's signal follows all earlier commands."""
        self._check(lib.VK_SUCCESS)
        self.wait(self.submit((), None))

    def completed(self) -> int:
        """Any thread may ask."""
        value = ffi.new("uint64_t*")
        self._check(lib.vkGetSemaphoreCounterValue(self._device, self.done, value))
        return int(value[0])

    def wait(self, number: int) -> None:
        """Any thread may wait."""
        semaphores, values = ffi.new("VkSemaphore*", self.done), ffi.new("uint64_t*", number)
        fields = [lib.VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, NULL, 0, 1, semaphores, values]
        wanted = ffi.new("VkSemaphoreWaitInfo*", fields)
        while result := lib.vkWaitSemaphores(self._device, wanted, _WAIT_NANOSECONDS):
            self._check(result)

    def afterwards(self, action: Callable[[], None]) -> None:
        """Has `retire` call `action` when all that is submitted so far has run."""
        self._pending.append((self.submitted, action))

    def retire(self) -> None:
        self._check(lib.VK_SUCCESS)
        while self._dropped:
            handle = self._recorded.pop(self._dropped.pop())
            self.afterwards(lambda handle=handle: self._free(handle))  # type: ignore[misc]
        completed = self.completed() if self._pending else 0
        while self._pending and self._pending[0][0] <= completed:
            self._pending.popleft()[1]()

    def _free(self, handle: Any) -> None:
        lib.vkFreeCommandBuffers(self._device, self._pool, 1, [handle])

    def _check(self, result: int) -> None:
        try:
            api.check(lib.VK_ERROR_DEVICE_LOST if self.lost else result)
        except api.DeviceLost as error:
            self.lost = api.DeviceLost(*error.args)
            raise
