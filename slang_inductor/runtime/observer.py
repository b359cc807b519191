"""Lets `explain`, `autotune` and their kin watch compiled code, on whichever thread it runs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from slang_inductor.codegen.generate import ScheduledKernel
from slang_inductor.debugging.check import checking
from slang_inductor.program.model import Program
from slang_inductor.runtime.device import DeviceKernel
from slang_inductor.runtime.planned.layout import Layout
from slang_inductor.tuning.site import Site
from slang_inductor.tuning.variants import Variant


@dataclass(frozen=True, eq=False)
class OpenProgram:
    """A program with its kernels on their devices."""

    program: Program
    kernels: tuple[DeviceKernel, ...]


class Observer:
    inspects = False
    """Whether it needs to stop at each kernel, which makes calls slow."""
    splits_batches = True
    """If it inspects, whether kernels that would share a launch get one each."""
    tunes = False

    def call(self, arguments: Sequence[Any], graph_break: str | None) -> None:
        """Dynamo calls a graph. If it ends before its function does, `graph_break` says why."""

    def graph(self, graph: OpenProgram) -> None:
        """A program is called."""

    @contextlib.contextmanager
    def inspect(self, kernel: DeviceKernel, variant: Variant, site: Site) -> Iterator[None]:
        """Surrounds a launch."""
        yield

    def launch(self, kernel: DeviceKernel, scheduled: ScheduledKernel) -> None:
        """A kernel has been launched."""

    def region(self, layout: Layout, index: int, bytes_in: int, bytes_out: int) -> None:
        """A planned region has been submitted, with the kernels that were launched last."""


observers: list[Observer] = []
_Observer = TypeVar("_Observer", bound=Observer)


@contextlib.contextmanager
def observing(observer: _Observer) -> Iterator[_Observer]:
    observers.append(observer)
    try:
        yield observer
    finally:
        observers.remove(observer)


def inspecting() -> bool:
    return any(observer.inspects for observer in observers)


def splitting_batches() -> bool:
    return any(observer.inspects and observer.splits_batches for observer in observers)


@contextlib.contextmanager
def announce(kernel: DeviceKernel, variant: Variant, site: Site | None) -> Iterator[None]:
    """Surrounds a launch that is not on the fast path. There is no site where we cannot stop."""
    with contextlib.ExitStack() as inspections:
        if site is not None:
            for observer in observers:
                if observer.inspects:
                    inspections.enter_context(observer.inspect(kernel, variant, site))
            if kernel.policy.tunes and variant.untuned:
                variant.tune(site)
            if kernel.policy.checks:
                inspections.enter_context(checking(site, variant.scheduled.schedule))
        yield
    for observer in observers:
        observer.launch(kernel, variant.scheduled)
