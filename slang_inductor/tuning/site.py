"""A launch that is about to happen, on the buffers that its real producers filled."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from slang_inductor.codegen.generate import ScheduledKernel
from slang_inductor.codegen.shader import Shader
from slang_inductor.dtypes import to_torch
from slang_inductor.ir import Kernel


class Site(abc.ABC):
    kernel: Kernel
    values: tuple[Any, ...]
    """The kernel's sizes, and then its scalars."""

    @abc.abstractmethod
    def precompile(self, shaders: Sequence[Shader]) -> None:
        """Side by side, so that `run` need not wait for each in turn."""

    @abc.abstractmethod
    def run(self, scheduled: ScheduledKernel) -> None: ...

    @abc.abstractmethod
    def seconds(
        self, scheduled: ScheduledKernel, prepare: Callable[[], None], repeats: int
    ) -> list[float]:
        """The device's own time for each run. `prepare` comes before each, and is not timed."""

    @abc.abstractmethod
    def reach(self, buffer: str) -> range:
        """The bytes that the kernel can reach. `read` and `write` count from the first."""

    @abc.abstractmethod
    def read(self, buffer: str, elements: range) -> torch.Tensor:
        """May be a view of the buffer."""

    @abc.abstractmethod
    def write(self, buffer: str, content: torch.Tensor) -> None: ...

    def first(self, buffer: str) -> int:
        return self.reach(buffer).start // self.kernel.buffers[buffer].itemsize

    def size(self, buffer: str) -> int:
        return len(self.reach(buffer)) // self.kernel.buffers[buffer].itemsize

    @property
    def numbers(self) -> dict[str, Any]:
        names = self.kernel.parameters[len(self.kernel.buffers) :]
        return dict(zip(names, self.values, strict=True))

    def dtype(self, buffer: str) -> torch.dtype:
        return to_torch(self.kernel.buffers[buffer])

    def copy_of(self, buffer: str) -> torch.Tensor:
        content = self.read(buffer, range(self.size(buffer)))
        return content if content._base is None else content.clone()

    @contextlib.contextmanager
    def preserving(self, buffers: Iterable[str]) -> Iterator[Callable[[Iterable[str]], None]]:
        """Puts them back as they were at the end. Yields a function that does so sooner."""
        original = {name: self.copy_of(name) for name in buffers}

        def restore(names: Iterable[str]) -> None:
            for name in names:
                self.write(name, original[name])

        try:
            yield restore
        finally:
            restore(original)
