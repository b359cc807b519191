"""What a generated wrapper module calls: it declares its kernels here, and runs them."""

import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from slang_inductor.ir import Kernel
from slang_inductor.runtime.device import Device
from slang_inductor.runtime.direct import BatchLauncher, DirectDevice, Launcher
from slang_inductor.runtime.observer import observers
from slang_inductor.runtime.variants import Policy, Variants
from slang_inductor.runtime.vulkan.segment import Segment

if TYPE_CHECKING:
    from slang_inductor.runtime.vulkan.device import VulkanDevice
    from slang_inductor.runtime.vulkan.runner import Runner


@dataclass(frozen=True)
class Origin:
    """The ATen ops, and the lines of the user's code, that something came from."""

    ops: tuple[str, ...]
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: str
    origin: Origin


@functools.cache
def open_device(target: str, cuda_index: int | None, vulkan_choice: str | None) -> Device:
    """Each target's bindings are imported only when it is used."""
    if target == "vulkan":
        from slang_inductor.runtime.vulkan.device import open_vulkan

        return open_vulkan(cuda_index, vulkan_choice)
    if target == "cuda":
        from slang_inductor.runtime.cuda import CudaDevice

        return CudaDevice(cuda_index or 0)
    from slang_inductor.runtime.cpu import CpuDevice

    return CpuDevice()


def fetch(tensors: Iterable[torch.Tensor]) -> None:
    """Starts a backward: those of its inputs that the forward left on Vulkan get their content."""
    from slang_inductor.runtime.vulkan import residency

    residency.fetch(tensors)


class Graph:
    """One wrapper module."""

    def __init__(self, kind: str, policy: Policy) -> None:
        self.kind, self._policy = kind, policy
        self.kernels: dict[Variants, list[Origin]] = {}
        self.fallbacks: list[Fallback] = []
        self.runners: list[Runner] = []
        self._compiled = False
        self._owners = 0

    def kernel(self, device: Device, hints: tuple[int, ...], kernel: Kernel) -> Variants:
        if isinstance(device, DirectDevice):
            return Launcher(device, hints, kernel, self._policy)
        return Variants(device, hints, kernel, self._policy)

    def batch(self, device: DirectDevice, sizes: tuple[int, ...], kernel: Kernel) -> Variants:
        return BatchLauncher(device, sizes, kernel, Policy(checks=self._policy.checks))

    def segment(self, device: "VulkanDevice", segment: Segment) -> "Runner":
        from slang_inductor.runtime.vulkan.runner import Runner

        self.runners.append(Runner(device, segment))
        return self.runners[-1]

    def owned_by(self, owner: object) -> None:
        """Inductor keeps a module for ever. Its memory goes when its last owner does."""
        if self.runners:
            self._owners += 1
            weakref.finalize(owner, self._disown).atexit = False

    def _disown(self) -> None:
        self._owners -= 1
        for runner in self.runners if not self._owners else ():
            runner.release()

    def uses(self, kernel: Variants, origin: Origin) -> None:
        self.kernels.setdefault(kernel, []).append(origin)

    def falls_back(self, op: str, reason: str, origin: Origin) -> None:
        self.fallbacks.append(Fallback(op, reason, origin))

    def enter(self) -> None:
        """Starts a call. The first compiles all kernels together, for the sizes they expect."""
        if not self._compiled:
            self._compile(with_candidates=self._policy.tunes)
            self._compiled = True
        for observer in observers:
            observer.graph(self)
            if observer.tunes:
                self._compile(with_candidates=True)

    def _compile(self, with_candidates: bool) -> None:
        for device in {kernel.device for kernel in self.kernels}:
            own = (kernel for kernel in self.kernels if kernel.device is device)
            programs = (
                each for kernel in own for each in kernel.expected_programs(with_candidates)
            )
            device.precompile([shader for program in programs for shader in program.shaders])
