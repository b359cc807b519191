"""What every target's device provides."""

import abc
import functools
import os
import struct
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from slang_inductor.codegen.capabilities import Capabilities
from slang_inductor.codegen.program import Dispatch
from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import KernelAssertionError, KernelIndexError
from slang_inductor.ir import DType, Kernel
from slang_inductor.toolchain.base import Toolchain

# Where Inductor logs the wrapper, so that TORCH_LOGS=output_code shows both.
_output_code = torch._logging.getArtifactLogger("torch._inductor.codecache", "output_code")

_SCALAR_FORMATS = {DType.FLOAT32: "f4x", DType.FLOAT64: "d", DType.UINT64: "Q"}


class Device(abc.ABC):
    target: str
    name: str
    model: str
    """What machines must have in common to share tuning records."""
    torch_device: torch.device
    capabilities: Capabilities
    toolchain: Toolchain
    has_float64 = True
    shares_memory = True
    """Whether ATen can work in the memory that kernels use."""
    workarounds: tuple[str, ...] = ()
    """What we do differently for lack of a feature."""

    def __init__(self) -> None:
        self._loading: dict[Shader, Future] = {}
        self._lock_of_loading = threading.RLock()

    @abc.abstractmethod
    def _load(self, shader: Shader, binary: bytes) -> Any:
        """Returns the target's handle to the function."""

    def _build_and_load(self, shader: Shader) -> Any:
        return self._load(shader, self.toolchain.build(shader))

    def start_loading(self, shaders: Iterable[Shader]) -> list[Future]:
        """Compiles what is new in the background, and tries again what has failed."""
        futures = []
        with self._lock_of_loading:
            for shader in shaders:
                known = self._loading.get(shader)
                if known is None or (known.done() and known.exception()):
                    _output_code.debug("Slang for %s:\n%s", self.target, shader.source)
                    pool = _compilers(os.getpid())
                    self._loading[shader] = pool.submit(self._build_and_load, shader)
                futures.append(self._loading[shader])
        return futures

    def precompile(self, shaders: Iterable[Shader]) -> None:
        """Loads those that it can. One that fails does so again when it is needed."""
        wait(self.start_loading(shaders))

    def load(self, shaders: Iterable[Shader]) -> list[Any]:
        return [future.result() for future in self.start_loading(shaders)]


@functools.cache
def _compilers(process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(os.cpu_count(), "slang-compiler")


def scalar_format(dtype: DType) -> str:
    return _SCALAR_FORMATS.get(dtype, "q")


def argument_layout(dispatch: Dispatch) -> struct.Struct:
    """Packs addresses, sizes and scalars as `Dispatch` documents."""
    kernel, batch = dispatch.kernel, dispatch.batch
    addresses = "Q" * (len(kernel.buffers) + bool(kernel.checks))
    scalars = "".join(scalar_format(scalar.dtype) for scalar in kernel.scalars)
    return struct.Struct(
        "Q" * batch + (addresses + "q" * len(kernel.sizes) + scalars) * (batch or 1)
    )


def failed_check(kernel: Kernel, status: int) -> KernelAssertionError:
    """The error for a status word that is not zero."""
    check = kernel.checks[status - 1]
    error = KernelIndexError if check.failure == "index" else KernelAssertionError
    return error(f"{check.message}, in kernel {kernel.name}")
