"""A scheduled kernel on a device, with all the work done that does not depend on its sizes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from slang_inductor.codegen.generate import Dispatch, ScheduledKernel
from slang_inductor.ir import Kernel
from slang_inductor.runtime.direct.device import DirectDevice, Run

_SCRATCH_ALIGNMENT = 256


class _Step(NamedTuple):
    function: Any
    dispatch: Dispatch
    groups: Callable[..., int]
    elements: Callable[..., int]
    buffers: list[int]
    numbers: list[int]
    """Where its own are among those of the whole kernel, whose scratch comes last."""


class Loaded:
    def __init__(self, kernel: Kernel, scheduled: ScheduledKernel, device: DirectDevice) -> None:
        self._scheduled, self._device = scheduled, device  # Launchers know it by its `id`.
        self._scratch_bytes = [
            (each.size * each.dtype.itemsize).evaluator(kernel.sizes) for each in scheduled.scratch
        ]
        buffers = [*kernel.buffers, *(scratch.name for scratch in scheduled.scratch)]
        numbers = [*kernel.sizes, *(scalar.name for scalar in kernel.scalars)]
        functions = device.load(scheduled.shaders)
        self._steps = [
            _Step(
                function,
                dispatch,
                dispatch.groups.evaluator(kernel.sizes),
                dispatch.kernel.work.evaluator(kernel.sizes),
                [*map(buffers.index, dispatch.shader.arguments.names("address"))],
                [*map(numbers.index, dispatch.shader.arguments.names("size", "scalar"))],
            )
            for function, dispatch in zip(functions, scheduled.dispatches, strict=True)
        ]
        self._all_in_order = [*range(len(kernel.buffers))], [*range(len(numbers))]

    def counts(self, sizes: Sequence[int]) -> tuple[list[int], list[int]]:
        """Each dispatch's groups, and each scratch buffer's bytes."""
        groups = [step.groups(*sizes) for step in self._steps]
        return groups, [count_bytes(*sizes) for count_bytes in self._scratch_bytes]

    def bind(self, sizes: Sequence[int]) -> Run:
        device, steps = self._device, []
        for function, dispatch, count_groups, count_elements, buffers, numbers in self._steps:
            if groups := count_groups(*sizes):
                run = device.bind(function, dispatch, groups, count_elements(*sizes))
                steps.append((run, buffers, numbers))
        if len(steps) == 1 and steps[0][1:] == self._all_in_order:
            return steps[0][0]
        offsets, scratch_bytes = [], 0
        for count_bytes in self._scratch_bytes:
            offsets.append(scratch_bytes)
            scratch_bytes += count_bytes(*sizes)
            scratch_bytes += -scratch_bytes % _SCRATCH_ALIGNMENT

        def run_all(addresses: Sequence[int], values: tuple[Any, ...]) -> None:
            if offsets:
                memory = device.scratch(scratch_bytes)
                start = memory.data_ptr()
                addresses = [*addresses, *[start + offset for offset in offsets]]
            for run, own_buffers, own_values in steps:
                run([addresses[at] for at in own_buffers], tuple([values[at] for at in own_values]))

        return run_all
