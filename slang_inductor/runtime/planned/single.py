"""One dispatch outside any graph, with its copies."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from slang_inductor.codegen.shader import Shader
from slang_inductor.runtime.buffers import Buffer, span
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.interface import Entry
from slang_inductor.runtime.planned.memory import ALIGNMENT
from slang_inductor.runtime.planned.recording import Recording
from slang_inductor.runtime.planned.table import folded_grid
from slang_inductor.runtime.planned.transport import Job, Transfer
from slang_inductor.stats import totals


class SingleLaunch:
    def __init__(self, device: PlannedDevice, shader: Shader, grid: Sequence[int]) -> None:
        [pipeline] = device.load([shader])
        self._device, self._pack = device, shader.arguments.packing.pack
        self._entry = Entry(pipeline, False, 0, folded_grid(math.prod(grid)))
        self._recording: Recording | None = None

    def __call__(self, buffers: Sequence[Buffer], numbers: Sequence[Any]) -> None:
        self._device.exclusively(self._launch, buffers, numbers)
        totals.launches += 1

    def _launch(self, buffers: Sequence[Buffer], numbers: Sequence[Any]) -> None:
        device = self._device
        uploads, downloads, addresses, held = [], [], [0] * len(buffers), []
        for part, members in _overlapping(buffers):
            # The copy is as aligned as the tensors are.
            base = part.start - part.start % ALIGNMENT
            held.append(room := device.heaps.allocate(part.stop - base))
            for at in members:
                tensor, _, writes = buffers[at]
                origin, size = tensor.data_ptr() - base, span(tensor)
                addresses[at] = room.address + origin
                if writes:
                    strided = not torch.ops.aten.is_non_overlapping_and_dense(tensor)
                    downloads.append(Transfer(tensor, range(size), room, origin, strided))
            if any(buffers[at].needed for at in members):
                first = buffers[members[0]].tensor
                uploads.append(Transfer(first, range(len(part)), room, part.start - base))
        table = self._pack(*addresses, *numbers)
        if self._recording is None:
            room = device.lasting.allocate(len(table))
            self._recording = Recording(device.queue, [self._entry], room)
        device.transport.run(uploads, Job(self._recording, lambda _: table), downloads)


def _overlapping(buffers: Sequence[Buffer]) -> list[tuple[range, list[int]]]:
    """Tensors that share bytes share one copy. Each group has its addresses and its positions."""
    groups: list[tuple[range, list[int]]] = []
    starts = (
        (each.tensor.data_ptr(), at) for at, each in enumerate(buffers) if each.tensor.numel()
    )
    for start, at in sorted(starts):
        part, members = range(start, start + span(buffers[at].tensor)), [at]
        if groups and start < groups[-1][0].stop:
            earlier, others = groups.pop()
            part, members = range(earlier.start, max(earlier.stop, part.stop)), [*others, at]
        groups.append((part, members))
    return groups
