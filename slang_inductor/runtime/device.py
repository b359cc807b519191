"""What every target's device provides."""

import abc
import contextlib
import os
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from slang_inductor.codegen.capabilities import Capabilities
from slang_inductor.codegen.program import Dispatch
from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import KernelAssertionError, KernelIndexError, SlangError
from slang_inductor.ir import DType, Kernel
from slang_inductor.toolchain.base import Toolchain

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
        self._loaded: dict[Shader, Any] = {}
        self._loading = threading.Lock()

    @abc.abstractmethod
    def _load(self, shader: Shader, binary: bytes) -> Any:
        """Returns the target's handle to the function."""

    def precompile(self, shaders: Sequence[Shader]) -> None:
        """Loads those that it can. One that fails does so again when it is needed."""
        new = [shader for shader in dict.fromkeys(shaders) if shader not in self._loaded]

        def attempt(shader: Shader) -> None:
            with contextlib.suppress(SlangError):
                self._loaded.setdefault(shader, self._load(shader, *self.toolchain.build([shader])))

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(attempt, new))

    def load(self, shaders: Sequence[Shader]) -> list[Any]:
        """Compiles what is new, all at once, and returns each shader's handle."""
        with self._loading:
            if new := [shader for shader in dict.fromkeys(shaders) if shader not in self._loaded]:
                # A Vulkan driver compiles as it loads.
                with ThreadPoolExecutor(os.cpu_count()) as pool:
                    handles = pool.map(self._load, new, self.toolchain.build(new))
                    self._loaded.update(zip(new, handles, strict=True))
            return [self._loaded[shader] for shader in shaders]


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
