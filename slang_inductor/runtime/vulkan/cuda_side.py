"""CUDA tensors on Vulkan: memory mapped into CUDA, and semaphores on torch's current stream."""

import logging
import os
import threading
import time
import types
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver

from slang_inductor.errors import UnsupportedError
from slang_inductor.runtime.direct.cuda import Context, checked
from slang_inductor.runtime.planned.sides import Side
from slang_inductor.runtime.vulkan import api
from slang_inductor.runtime.vulkan.api import ffi, lib, vk
from slang_inductor.runtime.vulkan.memory import VulkanBlock
from slang_inductor.runtime.vulkan.queue import VulkanQueue, timeline_semaphore

_log = logging.getLogger(__name__)

EXTENSIONS = ("VK_KHR_external_memory_fd", "VK_KHR_external_semaphore_fd")
_WATCH_SECONDS = 0.5


def device_uuid(index: int) -> bytes:
    return bytes(torch.cuda.get_device_properties(index).uuid.bytes)  # type: ignore[attr-defined]


class CudaSide(Side):
    asynchronous = True

    def __init__(self, index: int, device: Any, queue: VulkanQueue) -> None:
        self._index, self._device, self._queue = index, device, queue
        self.torch_device = torch.device("cuda", index)
        self._context = Context(index)
        self._ready = timeline_semaphore(device, exportable=True)
        self._handed_over = 0
        self._stream: int | None = None
        self._signal = driver.CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS()
        self._wait = driver.CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS()
        with self._context.current():
            self._cuda_ready, self._cuda_done = map(
                self._import_semaphore, (self._ready, queue.done)
            )
            self._last_use = checked(
                driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            )
        threading.Thread(target=self._watch, name="slang-vulkan-watchdog", daemon=True).start()

    def _export(self, function: str, description: Any) -> int:
        descriptor = ffi.new("int*")
        export = api.extension_function(self._device, function)
        api.check(export(self._device, ffi.addressof(description), descriptor))
        return int(descriptor[0])

    @staticmethod
    def _import(function: Any, description: Any) -> Any:
        """CUDA owns the file descriptor once the import has succeeded."""
        result = function(description)
        if result[0]:
            os.close(description.handle.fd)
        return checked(result)

    def _import_semaphore(self, semaphore: Any) -> Any:
        kind = lib.VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT
        description = driver.CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC()
        kinds = driver.CUexternalSemaphoreHandleType
        description.type = kinds.CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_FD
        wanted = vk.VkSemaphoreGetFdInfoKHR(semaphore=semaphore, handleType=kind)
        description.handle.fd = self._export("vkGetSemaphoreFdKHR", wanted)
        return self._import(driver.cuImportExternalSemaphore, description)

    def map(self, block: VulkanBlock) -> None:
        kind = lib.VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT
        description = driver.CUDA_EXTERNAL_MEMORY_HANDLE_DESC()
        description.type = (
            driver.CUexternalMemoryHandleType.CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD
        )
        description.size = block.memory_size
        wanted = vk.VkMemoryGetFdInfoKHR(memory=block.memory, handleType=kind)
        description.handle.fd = self._export("vkGetMemoryFdKHR", wanted)
        whole = driver.CUDA_EXTERNAL_MEMORY_BUFFER_DESC()
        whole.size = block.size

        def unmap() -> None:
            with self._context.current():
                # In the other order the memory leaks.
                checked(driver.cuMemFree(block.pointer))
                checked(driver.cuDestroyExternalMemory(memory))

        with self._context.current():
            memory = self._import(driver.cuImportExternalMemory, description)
            block.unmap = unmap
            block.pointer = int(checked(driver.cuExternalMemoryGetMappedBuffer(memory, whole)))

    def selected(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """The default stream has the same handle on every GPU, so the context decides."""
        previous = torch.cuda._exchange_device(self._index)
        try:
            self._context.adopt()
            if torch._C._cuda_isCurrentStreamCapturing():
                raise UnsupportedError(
                    "A CUDA graph cannot capture Vulkan work. Use the cuda target."
                )
            return action(*arguments)
        finally:
            torch.cuda._maybe_exchange_device(previous)

    def enter(self) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if stream != self._stream:
            checked(driver.cuStreamWaitEvent(stream, self._last_use, 0))
            self._stream = stream

    def leave(self) -> None:
        checked(driver.cuEventRecord(self._last_use, self._stream))

    def recover(self) -> None:
        if self._stream is not None:
            with self._context.current():
                self.leave()

    def drain(self) -> None:
        with self._context.current():
            checked(driver.cuEventSynchronize(self._last_use))

    def free_spare_memory(self) -> None:
        torch.cuda.empty_cache()

    def finish(self) -> None:
        torch.cuda.synchronize(self._index)

    def hand_over(self) -> tuple[Any, int]:
        self._signal.params.fence.value = self._handed_over = self._handed_over + 1
        checked(
            driver.cuSignalExternalSemaphoresAsync(
                [self._cuda_ready], [self._signal], 1, self._stream
            )
        )
        return self._ready, self._handed_over

    def take_back(self, number: int) -> None:
        self._wait.params.fence.value = number
        checked(
            driver.cuWaitExternalSemaphoresAsync([self._cuda_done], [self._wait], 1, self._stream)
        )

    def copy(self, target: int, source: int, size: int) -> None:
        checked(driver.cuMemcpyDtoDAsync(target, source, size, self._stream))

    def view(self, pointer: int, size: int) -> torch.Tensor:
        interface = {"shape": (size,), "typestr": "|u1", "data": (pointer, False), "version": 2}
        memory = types.SimpleNamespace(__cuda_array_interface__=interface)
        return torch.as_tensor(memory, device=self.torch_device)

    def _watch(self) -> None:
        """A lost device never signals, and would leave torch's stream waiting for ever."""
        try:
            while True:
                time.sleep(_WATCH_SECONDS)
                self._queue.completed()
        except api.DeviceLost as error:
            _log.error("%s", error)
        # CUDA cannot give the signal: its calls block behind the thread that waits for the stream.
        signal = vk.VkSemaphoreSignalInfo(
            semaphore=self._queue.done, value=self._queue.submitted + 1
        )
        lib.vkSignalSemaphore(self._device, ffi.addressof(signal))
