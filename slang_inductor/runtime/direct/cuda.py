"""The cuda target: cubins, launched through the driver API on torch's current stream."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from slang_inductor.codegen.generate import Dispatch
from slang_inductor.codegen.shader import Shader
from slang_inductor.description import Description
from slang_inductor.errors import DeviceError
from slang_inductor.runtime.direct.device import DirectDevice, Run
from slang_inductor.stats import totals

_MOST_ARGUMENT_BYTES = 32768
_MOST_THREADS = 1024
_PORTABLE_CLUSTER = 8
_HEAD_START_CYCLES = 300_000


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


def _describe(index: int) -> Description:
    properties = torch.cuda.get_device_properties(index)
    return Description(
        "cuda",
        properties.name,
        properties.warp_size,
        _MOST_THREADS,
        properties.multi_processor_count,
        max_cluster=_PORTABLE_CLUSTER if properties.major >= 9 else 1,
        architecture=(properties.major, properties.minor),
        wide_atomics=properties.major >= 9,
        forward_progress=True,
    )


class CudaDevice(DirectDevice):
    def __init__(self, index: int) -> None:
        super().__init__(_describe(index), torch.device("cuda", index))
        self.name = self.description.name
        self._context = Context(index)
        self._thread = _ThreadState(self._context)

    def _load(self, shader: Shader, binary: bytes) -> Any:
        with self._context.current():
            module = checked(driver.cuModuleLoadData(binary))
            return checked(driver.cuModuleGetFunction(module, shader.name.encode()))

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

        def run(addresses: Sequence[int], values: Sequence[Any]) -> None:
            totals.launches += 1
            pack_into(thread.arguments, 0, *addresses, *unused_status, *values)
            stream = current_stream(index)
            result = launch(function, groups, 1, 1, threads, 1, 1, 0, stream, thread.parameters, 0)
            if result[0]:
                checked(result)

        return run
