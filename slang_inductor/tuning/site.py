"""A launch that is about to happen, on the buffers that its real producers filled."""

import abc
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from slang_inductor.codegen.program import Program
from slang_inductor.ir import Kernel


class Site(abc.ABC):
    kernel: Kernel
    values: tuple[Any, ...]
    """The kernel's sizes, and then its scalars."""

    @abc.abstractmethod
    def run(self, program: Program) -> None: ...

    @abc.abstractmethod
    def seconds(self, program: Program, prepare: Callable[[], None], repeats: int) -> list[float]:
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
        dtype: torch.dtype = getattr(torch, str(self.kernel.buffers[buffer]))
        return dtype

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
