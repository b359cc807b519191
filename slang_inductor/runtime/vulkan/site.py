"""One kernel of a region, run on its own in the heap of a call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from slang_inductor.codegen.program import Program
from slang_inductor.runtime.variants import Variants
from slang_inductor.runtime.vulkan.device import VulkanDevice
from slang_inductor.runtime.vulkan.memory import Allocation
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

    def _runner(self, program: Program) -> Callable[[], None]:
        device, call = self._device, self._call
        bases, places = [*self._bases], dict(call.places)
        with device.turn():
            for scratch in program.scratch:
                size = scratch.size.evaluate(call.sizes) * scratch.dtype.itemsize
                places[scratch.name] = Place(len(bases), 0, range(size))
                bases.append((device.heaps.allocate(size), 0))
        table = tabulate(device, [call._replace(program=program, places=places)])
        addresses = [allocation.address + byte for allocation, byte in bases]
        fill = functools.partial(table.fill, addresses, self._scalars)
        work = Work(device.record(table), fill, table.checked)

        def run(held: object = bases) -> None:
            self._transport((), work, ())
            device.raise_failure(through=device.queue.submitted)

        return run

    def _transport(
        self, uploads: Sequence[Transfer], work: Work | None, downloads: Sequence[Transfer]
    ) -> None:
        with self._device.turn():
            self._device.transport.run(uploads, work, downloads)

    def _transfers(self, buffer: str, content: torch.Tensor, first: int) -> list[Transfer]:
        base, origin, _ = self._call.places[buffer]
        allocation, byte = self._bases[base]
        start = byte + origin + self._reach[buffer].start + first * content.element_size()
        return [Transfer(content, range(content.nbytes), allocation, start)] * bool(len(content))

    def run(self, program: Program) -> None:
        self._runner(program)()

    def seconds(self, program: Program, prepare: Callable[[], None], repeats: int) -> list[float]:
        run = self._runner(program)
        with self._device.transport.timed(self._device.stopwatch) as seconds:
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
        self._transport((), None, self._transfers(buffer, content, elements.start))
        return content

    def write(self, buffer: str, content: torch.Tensor) -> None:
        self._transport(self._transfers(buffer, content, 0), None, ())
