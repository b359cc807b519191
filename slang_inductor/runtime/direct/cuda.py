"""The cuda target: cubins, launched through the driver API on torch's current stream."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from slang_inductor.codegen.counts import power_below
from slang_inductor.codegen.generate import Dispatch
from slang_inductor.codegen.shader import Shader
from slang_inductor.description import Description, Fragment
from slang_inductor.errors import DeviceError
from slang_inductor.ir import DType
from slang_inductor.runtime.direct.device import DirectDevice, Run
from slang_inductor.stats import totals

_MOST_ARGUMENT_BYTES = 32768
_MOST_THREADS = 1024
_PORTABLE_CLUSTER = 8
_FRAGMENTS = tuple(Fragment(dtype, 16, 16, 16) for dtype in (DType.FLOAT16, DType.BFLOAT16))
_SHARED_ALLOWANCE = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_HEAD_START_CYCLES = 300_000
_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\0"


def checked(result: Sequence[Any]) -> Any:
    """Unwraps what a driver call returns: its status, then perhaps a value."""
    status, *values = result
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("The CUDA driver is out of device memory.")
    if status:
        _, description = driver.cuGetErrorString(status)
        raise DeviceError(f"CUDA error {status.name}: {description.decode()}")
    return values[0] if values else None


class Context:
    """The context that torch uses for one GPU."""

    def __init__(self, index: int) -> None:
        torch.cuda.init()
        self.handle = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))

    def adopt(self) -> None:
        """A thread that has not yet called CUDA, such as autograd's, has no current context."""
        if not int(checked(driver.cuCtxGetCurrent())):
            checked(driver.cuCtxSetCurrent(self.handle))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        checked(driver.cuCtxPushCurrent(self.handle))
        try:
            yield
        finally:
            checked(driver.cuCtxPopCurrent())


class _ThreadState(threading.local):
    """The driver reads the arguments after releasing the GIL, so each thread packs its own."""

    def __init__(self, context: Context) -> None:
        context.adopt()
        self.arguments = ctypes.create_string_buffer(_MOST_ARGUMENT_BYTES)
        self._parameters = ctypes.c_void_p(ctypes.addressof(self.arguments))
        self.parameters = ctypes.addressof(self._parameters)
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        self.early_launch = config = driver.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.attrs, config.numAttrs = [early], 1


def _largest_cluster(context: Context, shared_bytes: int) -> int:
    """A small GPU, or a MIG slice, has fewer processors together than are portable elsewhere.

    The driver is asked about a kernel whose shared memory leaves room for one group on each.
    """
    config = driver.CUlaunchConfig()
    config.gridDimX, config.blockDimX = _PORTABLE_CLUSTER, _MOST_THREADS
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = shared_bytes
    with context.current():
        module = checked(driver.cuModuleLoadData(_EMPTY_KERNEL))
        function = checked(driver.cuModuleGetFunction(module, b"empty"))
        checked(driver.cuFuncSetAttribute(function, _SHARED_ALLOWANCE, shared_bytes))
        largest = checked(driver.cuOccupancyMaxPotentialClusterSize(function, config))
        checked(driver.cuModuleUnload(module))
    return power_below(min(largest, _PORTABLE_CLUSTER))


def _describe(index: int, context: Context) -> Description:
    properties: Any = torch.cuda.get_device_properties(index)
    has_clusters, shared_bytes = properties.major >= 9, properties.shared_memory_per_block_optin
    return Description(
        "cuda",
        properties.name,
        properties.warp_size,
        _MOST_THREADS,
        properties.multi_processor_count,
        max_cluster=_largest_cluster(context, shared_bytes) if has_clusters else 1,
        tile_bytes=shared_bytes,
        architecture=(properties.major, properties.minor),
        wide_atomics=properties.major >= 9,
        overlaps_launches=properties.major >= 9,
        forward_progress=True,
        fragments=_FRAGMENTS if properties.major >= 8 else (),
        converts_sums=True,
        copies_tiles=properties.major >= 8,
        joined_teams=4 if (properties.major, properties.minor) == (9, 0) else 1,
    )


class CudaDevice(DirectDevice):
    def __init__(self, index: int) -> None:
        self._context = Context(index)
        super().__init__(_describe(index, self._context), torch.device("cuda", index))
        self.name = self.description.name
        with torch.cuda.device(index):  # Adopting a context would make its GPU the current one.
            self._thread = _ThreadState(self._context)

    def _load(self, shader: Shader, binary: bytes) -> Any:
        with self._context.current():
            module = checked(driver.cuModuleLoadData(binary))
            function = checked(driver.cuModuleGetFunction(module, shader.name.encode()))
            if shader.has_tiles:
                checked(driver.cuFuncSetAttribute(function, _SHARED_ALLOWANCE, shader.shared_bytes))
            return function

    @property
    def can_wait(self) -> bool:
        return not torch.cuda.is_current_stream_capturing()

    def seconds(
        self, run: Callable[[], None], prepare: Callable[[], None], repeats: int
    ) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        # The host gets ahead meanwhile, so that the GPU never waits for it between two events.
        torch.cuda._sleep(_HEAD_START_CYCLES * repeats)
        for start, stop in events:
            prepare()
            start.record()
            run()
            stop.record()
        events[-1][1].synchronize()
        return [start.elapsed_time(stop) * 1e-3 for start, stop in events]

    def bind_packed(
        self, function: Any, grid: Sequence[int], block: Sequence[int], elements: int
    ) -> Callable[[bytes], None]:
        thread, index = self._thread, self.torch_device.index
        launch = functools.partial(driver.cuLaunchKernel, function, *grid, *block, 0)

        def run(arguments: bytes) -> None:
            totals.launches += 1
            previous = torch.cuda._exchange_device(index)
            try:
                thread.arguments.raw = arguments
                checked(launch(torch._C._cuda_getCurrentRawStream(index), thread.parameters, 0))
            finally:
                torch.cuda._maybe_exchange_device(previous)

        return run

    def bind(self, function: Any, dispatch: Dispatch, groups: int, elements: int) -> Run:
        pack_into = dispatch.shader.arguments.packing.pack_into
        unused_status = (0,) if dispatch.kernel.checks else ()
        thread, threads, index = self._thread, dispatch.shader.threads, self.torch_device.index
        launch, current_stream = driver.cuLaunchKernel, torch._C._cuda_getCurrentRawStream
        shared = dispatch.shader.shared_bytes if dispatch.shader.has_tiles else 0

        def run(addresses: Sequence[int], values: Sequence[Any]) -> None:
            totals.launches += 1
            pack_into(thread.arguments, 0, *addresses, *unused_status, *values)
            stream, parameters = current_stream(index), thread.parameters
            result = launch(function, groups, 1, 1, threads, 1, 1, shared, stream, parameters, 0)
            if result[0]:
                checked(result)

        def run_early(addresses: Sequence[int], values: Sequence[Any]) -> None:
            totals.launches += 1
            pack_into(thread.arguments, 0, *addresses, *unused_status, *values)
            config = thread.early_launch
            config.gridDimX, config.blockDimX, config.sharedMemBytes = groups, threads, shared
            config.hStream = current_stream(index)
            checked(driver.cuLaunchKernelEx(config, function, thread.parameters, 0))

        return run_early if dispatch.shader.overlaps else run
