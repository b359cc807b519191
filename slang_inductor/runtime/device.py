"""What every target's device provides: its description, and shaders that are ready to launch."""

import abc
import functools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from slang_inductor import progress
from slang_inductor.codegen.shader import Shader
from slang_inductor.description import Description
from slang_inductor.errors import KernelAssertionError, KernelIndexError
from slang_inductor.ir import Kernel
from slang_inductor.program.model import KernelEntry, Policy
from slang_inductor.toolchain import cache
from slang_inductor.toolchain.choice import toolchain_for
from slang_inductor.tuning.variants import ALIGNED, Variant, Variants

# Where Inductor logs the wrapper, so that TORCH_LOGS=output_code shows both.
_output_code = torch._logging.getArtifactLogger("torch._inductor.codecache", "output_code")


class Device(abc.ABC):
    name: str
    """For people. It may name a driver or a compiler too."""
    workarounds: tuple[str, ...] = ()
    """What we do differently for lack of a feature."""

    def __init__(self, description: Description, torch_device: torch.device) -> None:
        """`torch_device` is where the tensors are whose kernels it runs."""
        self.description, self.torch_device = description, torch_device
        self.toolchain = toolchain_for(description)
        self._loading: dict[Shader, Future] = {}
        self.cache_keys: dict[Shader | None, set[str]] = {}
        """Of the disk cache's entries that each shader has used, and under None the device."""

    @abc.abstractmethod
    def _load(self, shader: Shader, binary: bytes) -> Any:
        """Returns the target's handle to the function."""

    @property
    def reports_spills(self) -> bool:
        return False

    def spills(self, function: Any) -> int:
        """How many values a thread keeps in memory for want of registers, if it reports that."""
        raise NotImplementedError

    def _build_and_load(self, shader: Shader) -> Any:
        with cache.noting(self.cache_keys.setdefault(shader, set())):
            return self._load(shader, self.toolchain.build(shader))

    def start_loading(self, shaders: Iterable[Shader]) -> list[Future]:
        """Compiles what is new in the background, and tries again what has failed.

        Two threads may start the same shader, which is harmless. A lock could outlast an interrupt.
        """
        futures = []
        for shader in shaders:
            future = self._loading.get(shader)
            if future is None or (future.done() and future.exception()):
                _output_code.debug("Slang for %s:\n%s", self.description.target, shader.source)
                future = _compilers(os.getpid()).submit(self._build_and_load, shader)
                self._loading[shader] = future
            futures.append(future)
        return futures

    def precompile(self, shaders: Iterable[Shader]) -> None:
        """Loads those that it can. One that fails does so again when it is needed."""
        _wait_for(self.start_loading(shaders))

    def load(self, shaders: Iterable[Shader]) -> list[Any]:
        _wait_for(futures := self.start_loading(shaders))
        return [future.result() for future in futures]


def _wait_for(futures: list[Future]) -> None:
    if not all(map(Future.done, futures)):
        with progress.shown(
            lambda: f"built {sum(map(Future.done, futures))} of {len(futures)} kernels"
        ):
            wait(futures)


@functools.cache
def _compilers(process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(os.cpu_count(), "slang-compiler")


class DeviceKernel(Variants):
    """A program's kernel on a device that is open."""

    def __init__(self, entry: KernelEntry, device: Device, policy: Policy) -> None:
        super().__init__(entry, device.description, policy)
        self.device = device

    def variant(self, sizes: Sequence[int], misaligned: frozenset[str] = ALIGNED) -> Variant:
        variant, device = super().variant(sizes, misaligned), self.device
        if device.reports_spills:
            variant.give_way(lambda shader: device.spills(*device.load([shader])))
        return variant


def failed_check(kernel: Kernel, status: int) -> KernelAssertionError:
    """The error for a status word that is not zero."""
    check = kernel.checks[status - 1]
    error = KernelIndexError if check.failure == "index" else KernelAssertionError
    return error(f"{check.message}, in kernel {kernel.name}")
