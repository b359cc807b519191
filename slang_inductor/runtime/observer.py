"""Lets `explain` and its kin see what compiled code does. A backward may run on any thread."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from slang_inductor.codegen.program import Program
    from slang_inductor.runtime.graph import Graph
    from slang_inductor.runtime.variants import Variants
    from slang_inductor.runtime.vulkan.layout import Layout


class Observer:
    def graph(self, graph: "Graph") -> None:
        """A wrapper module is called."""

    def graph_break(self, reason: str) -> None:
        """The graph that runs next ends before its function does."""

    def launch(self, kernel: "Variants", program: "Program", sizes: tuple[int, ...]) -> None:
        """A kernel has been launched."""

    def region(self, layout: "Layout", index: int, bytes_in: int, bytes_out: int) -> None:
        """A Vulkan region has been submitted, with the kernels that were launched last."""


observers: list[Observer] = []
_Observer = TypeVar("_Observer", bound=Observer)


@contextlib.contextmanager
def observing(observer: _Observer) -> Iterator[_Observer]:
    observers.append(observer)
    try:
        yield observer
    finally:
        observers.remove(observer)
