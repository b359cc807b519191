"""A Vulkan device, opened for the tensors of the CPU or of one CUDA device."""

import atexit
import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import DeviceError, TargetError, UnsupportedError
from slang_inductor.runtime.device import Device
from slang_inductor.runtime.vulkan import adapters, api, memory, probes
from slang_inductor.runtime.vulkan.api import ffi, lib, vk
from slang_inductor.runtime.vulkan.failures import Failures
from slang_inductor.runtime.vulkan.queue import Queue
from slang_inductor.runtime.vulkan.recording import Pipelines, Recording, Stopwatch
from slang_inductor.runtime.vulkan.sides import HostSide, Side
from slang_inductor.runtime.vulkan.table import Table
from slang_inductor.runtime.vulkan.transport import Transfer, Transport, Work
from slang_inductor.runtime.vulkan.turns import Turns
from slang_inductor.toolchain.spirv import capabilities

_Result = TypeVar("_Result")

# SPIR-V's capabilities that a device may lack: what each is for, and its feature.
_OPTIONAL = {
    9: ("float16", "shaderFloat16"),
    10: ("float64", "shaderFloat64"),
    12: ("64-bit atomics", "shaderBufferInt64Atomics"),
    22: ("16-bit integers", "shaderInt16"),
    39: ("8-bit integers", "shaderInt8"),
}


def _queue_family(families: Sequence[Any]) -> int:
    """One without graphics takes turns with CUDA sooner, and leaves the desktop its queue."""
    flags = [family.queueFlags for family in families]
    able = (at for at, each in enumerate(flags) if each & lib.VK_QUEUE_COMPUTE_BIT)
    return min(
        able,
        key=lambda at: (not families[at].timestampValidBits, flags[at] & lib.VK_QUEUE_GRAPHICS_BIT),
    )


def _create_device(adapter: adapters.Adapter, more_extensions: Sequence[str]) -> tuple[Any, int]:
    """Returns the device, and its queue's family."""
    families = api.listed(lib.vkGetPhysicalDeviceQueueFamilyProperties, adapter.handle)
    family = _queue_family(families)
    structs = adapters.feature_structs(adapter.extensions)
    for _, part, names in structs:
        for name in names:
            setattr(part, name, name in adapter.features)
    wanted = {extension for extension, _ in adapters.FEATURES.values()} & adapter.extensions
    queues = [vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])]
    description = vk.VkDeviceCreateInfo(
        pQueueCreateInfos=queues, ppEnabledExtensionNames=[*wanted, *more_extensions]
    )
    api.chain(description, *(each for each, _, _ in structs))
    return api.create(lib.vkCreateDevice, adapter.handle, description), family


class VulkanDevice(Device):
    """Its queue, pools and transport are for use within `in_turn`."""

    target = "vulkan"

    def __init__(self, adapter: adapters.Adapter, cuda_index: int | None) -> None:
        super().__init__()
        self.adapter = adapter
        self.name, self.capabilities = str(adapter), adapter.capabilities
        self.toolchain, self.has_float64 = adapter.toolchain, adapter.has_float64
        self.model = f"vulkan: {adapter.name}"
        self.torch_device = (
            torch.device("cpu") if cuda_index is None else torch.device("cuda", cuda_index)
        )
        self.side: Side
        if cuda_index is None:
            self.handle, family = _create_device(adapter, ())
            self.queue = Queue(self.handle, family, exportable=False)
            self.side = HostSide(self.queue)
        else:
            from slang_inductor.runtime.vulkan import cuda_side

            self.handle, family = _create_device(adapter, cuda_side.EXTENSIONS)
            self.queue = Queue(self.handle, family, exportable=True)
            self.side = cuda_side.CudaSide(cuda_index, self.handle, self.queue)
        self._cached_by_host = adapter.unified and self._has_memory(_UNIFIED)
        self.shares_memory = self.side.asynchronous or self._cached_by_host
        self.pipelines = Pipelines(self.handle, adapter.subgroup_size)

        self.allocation_limit = limit = (
            adapter.allocation_limit // memory.ALIGNMENT * memory.ALIGNMENT
        )
        # What outlives a call has its own pool, so that it never pins a large heap.
        self.heaps = memory.Pool(self._device_block, self._drain, limit)
        self.lasting = memory.Pool(self._device_block, self._drain, limit)
        self.staging = memory.Pool(self._staging_block, self._drain, limit)
        self.transport = Transport(self.queue, self.side, self.staging)
        self._turns = Turns(self._recover)
        self._process = os.getpid()
        self._wants_trim = False
        atexit.register(self._at_exit)

    def _has_memory(self, flags: int) -> bool:
        offered = ffi.new("VkPhysicalDeviceMemoryProperties*")
        lib.vkGetPhysicalDeviceMemoryProperties(self.adapter.handle, offered)
        kinds = offered.memoryTypes[0 : offered.memoryTypeCount]
        return any(kind.propertyFlags & flags == flags for kind in kinds)

    def _device_block(self, size: int) -> memory.Block:
        flags = _UNIFIED if self._cached_by_host else memory.LOCAL
        return self._block(size, (flags,), exported=self.side.asynchronous)

    def _staging_block(self, size: int) -> memory.Block:
        return self._block(size, (memory.MAPPED | memory.CACHED, memory.MAPPED), exported=False)

    def _block(self, size: int, flags: tuple[int, ...], exported: bool) -> memory.Block:
        create = functools.partial(memory.Block, self.adapter, self.handle, size, flags, exported)
        try:
            block = create()
        except torch.OutOfMemoryError:
            self._trim()
            if exported:
                torch.cuda.empty_cache()
            try:
                block = create()
            except torch.OutOfMemoryError:
                raise torch.OutOfMemoryError(
                    f"{self.name} has no room for {size:,} more bytes, beside the "
                    f"{self.reserved:,} that Slang kernels hold. Use smaller tensors."
                ) from None
        if exported:
            try:
                self.side.map(block)  # type: ignore[attr-defined]
            except BaseException:
                block.destroy()
                raise
        return block

    @property
    def reserved(self) -> int:
        return self.heaps.reserved + self.lasting.reserved + self.staging.reserved

    def _load(self, shader: Shader, binary: bytes) -> Any:
        for number in capabilities(binary) & _OPTIONAL.keys():
            what, feature = _OPTIONAL[number]
            if feature not in self.adapter.features:
                raise UnsupportedError(
                    f"Kernel {shader.name} needs {what}, which {self.name} lacks. Use 32-bit "
                    "numbers there."
                )
        if shader.threads > self.adapter.largest_block:
            raise UnsupportedError(
                f"Kernel {shader.name} has blocks of {shader.threads} threads, and {self.name} "
                f"allows {self.adapter.largest_block}. Use a smaller blockSize."
            )
        return self.pipelines.create(binary, self.capabilities.is_whole_subgroups(shader.threads))

    def in_turn(self, action: Callable[..., _Result], *arguments: Any) -> _Result:
        """Calls it while the device is this thread's, with its stream after the earlier users."""
        self._check_process()
        self.side.check_usable()
        result = self._turns.take(self._on_stream, action, arguments)
        if self._wants_trim:
            self.trim()
        return result

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise TargetError("Vulkan does not survive a fork. Start the process with 'spawn'.")

    def _on_stream(self, action: Callable[..., _Result], arguments: Sequence[Any]) -> _Result:
        self.side.enter()
        result = action(*arguments)
        self.side.leave()
        return result

    def _recover(self) -> None:
        self.queue.recover()
        self.side.recover()
        for pool in (self.heaps, self.lasting, self.staging):
            pool.recover()

    def run(
        self, uploads: Sequence[Transfer], work: Work | None, downloads: Sequence[Transfer]
    ) -> None:
        self.in_turn(self.transport.run, uploads, work, downloads)

    def raise_failure(self, failures: Failures, through: int) -> None:
        """Waits for that submit, and raises the first of the failures that are known by then."""
        self._check_process()
        if through and self.side.asynchronous:
            self.queue.wait(through)
        self._turns.take(self.queue.retire)
        if failures.awaited == through:
            failures.awaited = 0
        failures.raise_first()

    def record(self, table: Table) -> Recording:
        room = self.in_turn(self.lasting.allocate, table.words.nbytes)
        return self.in_turn(Recording, self.queue, self.pipelines.layout, table.entries, room)

    @functools.cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.handle, self.adapter.tick_seconds)

    def trim(self) -> None:
        """Gives idle memory back to the driver, now or when the device is next free."""
        self._wants_trim = os.getpid() == self._process and not self.queue.lost
        if self._wants_trim:
            self._turns.take_if_free(self._trim)

    def _trim(self) -> None:
        self._wants_trim = False
        self._drain()
        for pool in (self.heaps, self.lasting, self.staging):
            pool.trim()

    def _drain(self) -> None:
        self.queue.wait(self.queue.submitted)
        self.side.drain()
        self.transport.forget_blocks()
        self.queue.retire()

    def _at_exit(self) -> None:
        """A driver that unloads under running work crashes."""
        if os.getpid() == self._process:
            with contextlib.suppress(DeviceError):
                self._turns.take(self._finish_work)

    def _finish_work(self) -> None:
        self.queue.wait(self.queue.submitted)
        self.queue.retire()


_UNIFIED = memory.LOCAL | memory.MAPPED | memory.CACHED
# Threads must not open one device twice: what one graph leaves there, another finds by address.
_opening = threading.RLock()


def open_vulkan(cuda_index: int | None, choice: str | None) -> VulkanDevice:
    uuid = None
    if cuda_index is not None:
        from slang_inductor.runtime.vulkan.cuda_side import device_uuid

        uuid = device_uuid(cuda_index)
    with _opening:
        adapter = adapters.choose(adapters.adapters(), choice, uuid)
        device = _open(adapter, cuda_index)
    if device is None:
        raise TargetError(
            f"{adapter} stops loops after 65,535 trips, "
            "and would give wrong results. Install a newer lavapipe, such as conda-forge's "
            "mesa-lavapipe, and set VK_ICD_FILENAMES to its lvp_icd file."
        )
    return device


@functools.cache
def _open(adapter: adapters.Adapter, cuda_index: int | None) -> VulkanDevice | None:
    device = VulkanDevice(adapter, cuda_index)
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        if adapter.kind == "software" and not probes.runs_long_loops(device):
            return None
        offered = adapter.capabilities.fragments
        usable = tuple(each for each in offered if probes.holds_sums_once(device, each))
    device.capabilities = dataclasses.replace(device.capabilities, fragments=usable)
    device.workarounds = adapter.workarounds(device.capabilities)
    return device
