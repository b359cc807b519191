"""Launches kernels straight on torch's memory, as the cuda and cpu targets do."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from slang_inductor.codegen.lanes import WIDEST_ACCESS
from slang_inductor.codegen.program import Dispatch, Program
from slang_inductor.ir import Kernel
from slang_inductor.runtime.device import Device
from slang_inductor.runtime.observer import observers
from slang_inductor.runtime.variants import Variants

Run = Callable[[Sequence[int], Sequence[Any]], None]
"""Takes the addresses of the buffers, then the sizes and scalars."""

_REMEMBERED_SIZES = 1024
_SCRATCH_ALIGNMENT = 256

_NONE: frozenset[str] = frozenset()
_address_of = torch.Tensor.data_ptr


class DirectDevice(Device):
    torch_device: torch.device

    @abc.abstractmethod
    def bind(self, function: Any, dispatch: Dispatch, groups: int, elements: int) -> Run:
        """Does all of a launch's work that does not depend on its arguments."""


class Launcher(Variants):
    device: DirectDevice

    def __init__(self, device: DirectDevice, hints: tuple[int, ...], kernel: Kernel) -> None:
        super().__init__(device, hints, kernel)
        self._runs: dict[tuple, Run] = {}
        self._needs_alignment = not device.capabilities.serial

    def __call__(
        self, tensors: tuple[torch.Tensor, ...], sizes: tuple[int, ...], scalars: tuple[Any, ...]
    ) -> None:
        addresses = [*map(_address_of, tensors)]
        key: tuple = sizes
        misaligned: frozenset[str] = _NONE
        if self._needs_alignment and math.gcd(WIDEST_ACCESS, *addresses) != WIDEST_ACCESS:
            pairs = zip(self.kernel.buffers, addresses, strict=True)
            misaligned = frozenset(name for name, address in pairs if address % WIDEST_ACCESS)
            key = (sizes, misaligned)
        if (run := self._runs.get(key)) is None:
            if len(self._runs) == _REMEMBERED_SIZES:
                self._runs.clear()
            run = self._runs[key] = self.bind(self.program(sizes, misaligned), sizes)
        run(addresses, sizes + scalars)
        for observer in observers:
            observer.launch(self, self.program(sizes, misaligned), sizes)

    def bind(self, program: Program, sizes: Sequence[int]) -> Run:
        kernel, device = self.kernel, self.device
        known = dict(zip(kernel.sizes, sizes, strict=True))
        offsets, scratch_bytes = [], 0
        for scratch in program.scratch:
            offsets.append(scratch_bytes)
            scratch_bytes += scratch.size.evaluate(known) * scratch.dtype.itemsize
            scratch_bytes += -scratch_bytes % _SCRATCH_ALIGNMENT

        buffers = [*kernel.buffers, *(scratch.name for scratch in program.scratch)]
        numbers = [*kernel.sizes, *(scalar.name for scalar in kernel.scalars)]
        functions = device.load([dispatch.shader for dispatch in program.dispatches])
        steps = []
        for function, dispatch in zip(functions, program.dispatches, strict=True):
            piece = dispatch.kernel
            if groups := dispatch.groups.evaluate(known):
                elements = (piece.rows * piece.row_size).evaluate(known)
                own_numbers = [*piece.sizes, *(scalar.name for scalar in piece.scalars)]
                steps.append((
                    device.bind(function, dispatch, groups, elements),
                    [*map(buffers.index, piece.buffers)],
                    [*map(numbers.index, own_numbers)],
                ))  # fmt: skip
        if len(steps) == 1 and steps[0][1:] == ([*range(len(buffers))], [*range(len(numbers))]):
            return steps[0][0]

        def run_all(addresses: Sequence[int], values: Sequence[Any]) -> None:
            if offsets:
                memory = torch.empty(scratch_bytes, dtype=torch.uint8, device=device.torch_device)
                start = memory.data_ptr()
                addresses = [*addresses, *(start + offset for offset in offsets)]
            for run, own_buffers, own_values in steps:
                run([addresses[at] for at in own_buffers], [values[at] for at in own_values])

        return run_all
