"""A launch that is about to happen, on the buffers that its real producers filled."""

import abc
from collections.abc import Callable

import torch

from slang_inductor.codegen.program import Program
from slang_inductor.ir import Kernel


class Site(abc.ABC):
    kernel: Kernel

    @abc.abstractmethod
    def run(self, program: Program) -> None: ...

    @abc.abstractmethod
    def seconds(self, program: Program, prepare: Callable[[], None], repeats: int) -> list[float]:
        """The device's own time for each run. `prepare` comes before each, and is not timed."""

    @abc.abstractmethod
    def size(self, buffer: str) -> int:
        """How many elements the kernel can reach. The two methods below count from the first."""

    @abc.abstractmethod
    def read(self, buffer: str, elements: range) -> torch.Tensor:
        """May be a view of the buffer."""

    @abc.abstractmethod
    def write(self, buffer: str, content: torch.Tensor) -> None: ...

    def dtype(self, buffer: str) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, str(self.kernel.buffers[buffer]))
        return dtype

    def copy_of(self, buffer: str) -> torch.Tensor:
        content = self.read(buffer, range(self.size(buffer)))
        return content if content._base is None else content.clone()
