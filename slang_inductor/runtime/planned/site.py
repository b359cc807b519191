"""One kernel of a region, run on its own in the heap of a call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from slang_inductor.codegen.generate import ScheduledKernel
from slang_inductor.codegen.shader import Shader
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.failures import Failures
from slang_inductor.runtime.planned.interface import Stopwatch
from slang_inductor.runtime.planned.memory import Allocation
from slang_inductor.runtime.planned.table import Invocation, Placement, tabulate
from slang_inductor.runtime.planned.transport import Job, Transfer
from slang_inductor.tuning.site import Site
from slang_inductor.tuning.variants import Variants


class PlannedSite(Site):
    def __init__(
        self,
        device: PlannedDevice,
        kernel: Variants,
        call: Invocation,
        bases: Sequence[tuple[Allocation, int]],
        scalars: Sequence[Any],
    ) -> None:
        """Each base is an allocation, and a byte in it."""
        self.kernel, self._device, self._call = kernel.kernel, device, call
        self._bases, self._scalars = bases, scalars
        sizes = tuple(call.sizes.values())
        self.values = (*sizes, *scalars)
        self._reach = {
            name: kernel.reach(name, sizes, call.places[name].window)
            for name in self.kernel.buffers
        }

    def _runner(
        self, scheduled: ScheduledKernel, timing: tuple[Stopwatch, list[float]] | None = None
    ) -> Callable[[], None]:
        device, call = self._device, self._call
        bases, places = [*self._bases], dict(call.places)
        for scratch in scheduled.scratch:
            size = scratch.size.evaluate(call.sizes) * scratch.dtype.itemsize
            places[scratch.name] = Placement(len(bases), 0, range(size))
            bases.append((device.exclusively(device.heaps.allocate, size), 0))
        table = tabulate(device, [call._replace(scheduled=scheduled, places=places)])
        addresses = [allocation.address + byte for allocation, byte in bases]
        fill = functools.partial(table.fill, addresses, self._scalars)
        failures = Failures()
        job = Job(
            device.record(table.entries, table.words.nbytes), fill, table.checked, failures, timing
        )

        def run(held: object = bases) -> None:
            device.run((), job, ())
            device.raise_failure(failures, through=device.queue.submitted)

        return run

    def _transfers(self, buffer: str, content: torch.Tensor, first: int) -> list[Transfer]:
        base, origin, _ = self._call.places[buffer]
        allocation, byte = self._bases[base]
        start = byte + origin + self._reach[buffer].start + first * content.element_size()
        return [Transfer(content, range(content.nbytes), allocation, start)] if len(content) else []

    def precompile(self, shaders: Sequence[Shader]) -> None:
        self._device.precompile(shaders)

    def run(self, scheduled: ScheduledKernel) -> None:
        self._runner(scheduled)()

    def seconds(
        self, scheduled: ScheduledKernel, prepare: Callable[[], None], repeats: int
    ) -> list[float]:
        seconds: list[float] = []
        run = self._runner(scheduled, (self._device.stopwatch, seconds))
        for _ in range(repeats):
            prepare()
            run()
        return seconds

    def reach(self, buffer: str) -> range:
        return self._reach[buffer]

    def read(self, buffer: str, elements: range) -> torch.Tensor:
        content = torch.empty(
            len(elements), dtype=self.dtype(buffer), device=self._device.torch_device
        )
        self._device.run((), None, self._transfers(buffer, content, elements.start))
        return content

    def write(self, buffer: str, content: torch.Tensor) -> None:
        self._device.run(self._transfers(buffer, content, 0), None, ())
