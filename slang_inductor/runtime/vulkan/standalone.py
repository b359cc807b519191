"""One dispatch outside any graph, with its copies."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from slang_inductor.runtime.standalone import Buffer, span
from slang_inductor.runtime.vulkan.device import VulkanDevice
from slang_inductor.runtime.vulkan.memory import ALIGNMENT
from slang_inductor.runtime.vulkan.recording import Entry, Recording
from slang_inductor.runtime.vulkan.transport import Transfer, Work
from slang_inductor.stats import totals


class VulkanLaunch:
    def __init__(self, device: VulkanDevice, pipeline: Any, grid: Sequence[int]) -> None:
        self._device = device
        self._entry = Entry(pipeline, False, 0, math.prod(grid))
        self._recording: Recording | None = None

    def __call__(self, buffers: Sequence[Buffer], numbers: bytes) -> None:
        self._device.in_turn(self._launch, buffers, numbers)
        totals.launches += 1

    def _launch(self, buffers: Sequence[Buffer], numbers: bytes) -> None:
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
                strided = not _is_dense(tensor.shape, tensor.stride())
                downloads += [Transfer(tensor, range(size), room, origin, strided)] * writes
            if any(buffers[at].needed for at in members):
                first = buffers[members[0]].tensor
                uploads.append(Transfer(first, range(len(part)), room, part.start - base))
        table = struct.pack(f"{len(addresses)}Q", *addresses) + numbers
        if self._recording is None:
            layout, room = device.pipelines.layout, device.lasting.allocate(len(table))
            self._recording = Recording(device.queue, layout, [self._entry], room)
        device.transport.run(uploads, Work(self._recording, lambda _: table), downloads)


def _is_dense(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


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
