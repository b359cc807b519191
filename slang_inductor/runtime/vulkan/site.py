"""One kernel of a region, run on its own in the heap of a call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from slang_inductor.codegen.program import Program
from slang_inductor.runtime.variants import Variants
from slang_inductor.runtime.vulkan.device import VulkanDevice
from slang_inductor.runtime.vulkan.failures import Failures
from slang_inductor.runtime.vulkan.memory import Allocation
from slang_inductor.runtime.vulkan.recording import Stopwatch
from slang_inductor.runtime.vulkan.table import Call, Place, tabulate
from slang_inductor.runtime.vulkan.transport import Transfer, Work
from slang_inductor.tuning.site import Site


class VulkanSite(Site):
    def __init__(
        self,
        device: VulkanDevice,
        kernel: Variants,
        call: Call,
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
        self, program: Program, timing: tuple[Stopwatch, list[float]] | None = None
    ) -> Callable[[], None]:
        device, call = self._device, self._call
        bases, places = [*self._bases], dict(call.places)
        for scratch in program.scratch:
            size = scratch.size.evaluate(call.sizes) * scratch.dtype.itemsize
            places[scratch.name] = Place(len(bases), 0, range(size))
            bases.append((device.in_turn(device.heaps.allocate, size), 0))
        table = tabulate(device, [call._replace(program=program, places=places)])
        addresses = [allocation.address + byte for allocation, byte in bases]
        fill = functools.partial(table.fill, addresses, self._scalars)
        failures = Failures()
        work = Work(device.record(table), fill, table.checked, failures, timing)

        def run(held: object = bases) -> None:
            device.run((), work, ())
            device.raise_failure(failures, through=device.queue.submitted)

        return run

    def _transfers(self, buffer: str, content: torch.Tensor, first: int) -> list[Transfer]:
        base, origin, _ = self._call.places[buffer]
        allocation, byte = self._bases[base]
        start = byte + origin + self._reach[buffer].start + first * content.element_size()
        return [Transfer(content, range(content.nbytes), allocation, start)] * bool(len(content))

    def run(self, program: Program) -> None:
        self._runner(program)()

    def seconds(self, program: Program, prepare: Callable[[], None], repeats: int) -> list[float]:
        seconds: list[float] = []
        run = self._runner(program, (self._device.stopwatch, seconds))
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
