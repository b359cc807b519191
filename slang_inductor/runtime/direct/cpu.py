"""The cpu target: shared libraries, run on torch's own thread pool."""

import ctypes
import hashlib
import math
import platform
import sys
import tempfile
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler

from slang_inductor.codegen.generate import Dispatch
from slang_inductor.codegen.shader import Shader
from slang_inductor.description import CPU
from slang_inductor.errors import DeviceError
from slang_inductor.runtime.device import failed_check
from slang_inductor.runtime.direct.device import DirectDevice, Run
from slang_inductor.stats import totals
from slang_inductor.toolchain import cache
from slang_inductor.toolchain.cpp import ENTRY_POINT, CppToolchain

# Less work than this is not worth waking another thread for.
_ELEMENTS_FOR_A_THREAD = 16384
# Windows does not look for a function in the libraries that another one imports.
_TORCH = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__


def _loaded(binary: bytes) -> ctypes.CDLL:
    if sys.platform == "win32":
        # A DLL cannot be deleted while it is loaded, so all processes share one copy of each.
        name = hashlib.sha256(binary).hexdigest()
        path = Path(tempfile.gettempdir(), "slang-inductor-kernels", f"{name}.dll")
        cache.write_unless_there(path, binary)
        return ctypes.CDLL(str(path))
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        Path(file.name).write_bytes(binary)
        return ctypes.CDLL(file.name)


class CpuDevice(DirectDevice):
    def __init__(self) -> None:
        super().__init__(CPU, torch.device("cpu"))
        assert isinstance(self.toolchain, CppToolchain)
        self.name = f"{platform.machine()}, through {self.toolchain.compiler.name}"
        # Part of torch's stable C interface. It obeys torch.get_num_threads().
        self._parallel_for = ctypes.CDLL(_TORCH).torch_parallel_for
        self._parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]

    def _load(self, shader: Shader, binary: bytes) -> int | None:
        return ctypes.cast(_loaded(binary)[ENTRY_POINT], ctypes.c_void_p).value

    def seconds(
        self, run: Callable[[], None], prepare: Callable[[], None], repeats: int
    ) -> list[float]:
        return timeit.repeat(run, prepare, repeat=repeats, number=1)

    def bind_packed(
        self, function: Any, grid: Sequence[int], block: Sequence[int], elements: int
    ) -> Callable[[bytes], None]:
        groups, parallel_for = math.prod(grid), self._parallel_for
        grain = max(_ELEMENTS_FOR_A_THREAD * groups // max(elements, 1), 1)

        def run(arguments: bytes) -> None:
            totals.launches += 1
            if parallel_for(0, groups, grain, function, arguments):
                raise DeviceError("torch's thread pool failed to run a kernel.")

        return run

    def bind(self, function: Any, dispatch: Dispatch, groups: int, elements: int) -> Run:
        kernel, pack = dispatch.kernel, dispatch.shader.arguments.packing.pack
        run_packed = self.bind_packed(function, [groups], [1], elements)

        def run(addresses: Sequence[int], values: Sequence[Any]) -> None:
            if profiler._is_profiler_enabled:
                with profiler.record_function(kernel.name):
                    run_packed(pack(*addresses, *values))
            else:
                run_packed(pack(*addresses, *values))

        def run_checked(addresses: Sequence[int], values: Sequence[Any]) -> None:
            status = ctypes.c_uint32()
            run([*addresses, ctypes.addressof(status)], values)
            if status.value:
                raise failed_check(kernel, status.value)

        return run_checked if kernel.checks else run
