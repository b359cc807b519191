"""One submit: copies in, a recording, copies out."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from slang_inductor.ir import Kernel
from slang_inductor.runtime.device import failed_check
from slang_inductor.runtime.vulkan.api import ffi, lib
from slang_inductor.runtime.vulkan.failures import Failures
from slang_inductor.runtime.vulkan.memory import Allocation, Pool, aligned
from slang_inductor.runtime.vulkan.queue import Commands, Queue, full_barrier
from slang_inductor.runtime.vulkan.recording import Recording, Stopwatch
from slang_inductor.runtime.vulkan.sides import Side
from slang_inductor.stats import totals

_REMEMBERED_COPIES = 256
# Each submit in flight holds staging memory. The host waits only when it is this far ahead.
_MOST_IN_FLIGHT = 64

# The source and target buffers, the offset in each, and the size.
_Copy = tuple[Any, Any, int, int, int]


class Transfer(NamedTuple):
    """`part` counts bytes from the tensor's first element, which belongs at `origin`."""

    tensor: torch.Tensor
    part: range
    allocation: Allocation
    origin: int
    strided: bool = False
    """Whether the bytes between the tensor's elements belong to others. `part` is all of it."""


class Work(NamedTuple):
    recording: Recording
    table: Callable[[int], bytes]
    """Takes the address of the status words."""
    checked: Sequence[Kernel] = ()
    """The kernel behind each status word."""
    failures: Failures | None = None
    """Where those that fail are reported."""
    timing: tuple[Stopwatch, list[float]] | None = None
    """The list gets the device's time for the recording, without the copies."""


class Transport:
    """Device memory that torch's side cannot reach is copied through staging memory."""

    def __init__(self, queue: Queue, side: Side, staging: Pool) -> None:
        self._queue, self._side, self._staging = queue, side, staging
        self._copy_commands = functools.lru_cache(_REMEMBERED_COPIES)(self._record_copies)

    def forget_blocks(self) -> None:
        self._copy_commands.cache_clear()

    def run(
        self, uploads: Sequence[Transfer], work: Work | None, downloads: Sequence[Transfer]
    ) -> None:
        queue, side = self._queue, self._side
        if side.asynchronous and queue.submitted > _MOST_IN_FLIGHT:
            queue.wait(queue.submitted - _MOST_IN_FLIGHT)
        queue.retire()
        # All staging memory comes first, since growing a pool may wait for the queue.
        held: list[object] = [work]
        before: list[_Copy] = []
        after: list[_Copy] = []
        status = self._status_words(len(work.checked)) if work and work.checked else None
        targets = self._reach(uploads, before, held, upload=True)
        sources = self._reach(downloads, after, held, upload=False)
        # The table is staged last and copied apart, so the other copies are the same without it.
        table = work.table(status.address if status else 0) if work else b""
        update = self._stage_table(work.recording, table, held) if work else ()
        commands = [work.recording.commands] if work else []
        if work and work.timing:
            commands = [work.recording.timed_by(work.timing[0])]
        if work or before or after:
            # One barrier before the recording is enough.
            leading = [copies for copies in (update, tuple(before)) if copies] or [()]
            commands = [
                *map(self._copy_commands, leading),
                *commands,
                self._copy_commands(tuple(after)),
            ]

        for (tensor, part, *_), target in zip(uploads, targets, strict=True):
            side.copy(target, tensor.data_ptr() + part.start, len(part))
            totals.bytes_to_device += len(part)
        if commands:
            if work:
                work.recording.table_content = b""  # Unknown, if this is interrupted.
            number = queue.submit(commands, side.hand_over())
            if work:
                work.recording.table_content = table
            totals.submits += 1
            queue.afterwards(held.clear)
            if work and work.failures and status:
                report = functools.partial(_read_status, status, work.checked, work.failures)
                queue.afterwards(report)
                work.failures.awaited = number
            side.take_back(number)
            if work and work.timing:
                stopwatch, seconds = work.timing
                queue.wait(number)
                seconds.append(stopwatch.seconds())
        for transfer, source in zip(downloads, sources, strict=True):
            self._copy_back(transfer, source)

    def upload(self, tensor: torch.Tensor, part: range, allocation: Allocation) -> None:
        self.run([Transfer(tensor, part, allocation, 0)], None, ())

    def _status_words(self, count: int) -> Allocation:
        status = self._staging.allocate(4 * count)
        ctypes.memset(status.pointer, 0, len(status.part))
        return status

    def _stage_table(
        self, recording: Recording, content: bytes, held: list[object]
    ) -> tuple[_Copy, ...]:
        """The copy that brings the recording's table up to date, unless it already is."""
        if content == recording.table_content:
            return ()
        staged, table = self._staging.allocate(len(content)), recording.table
        ctypes.memmove(staged.pointer, content, len(content))
        held.append(staged)
        buffers = staged.block.buffer, table.block.buffer
        return ((*buffers, staged.part.start, table.part.start, len(content)),)

    def _reach(
        self, transfers: Sequence[Transfer], copies: list[_Copy], held: list[object], upload: bool
    ) -> list[int]:
        """Where torch's side finds the first byte of each transfer."""
        pointers = []
        for _, part, allocation, origin, _ in transfers:
            if allocation.pointer:
                pointers.append(allocation.pointer + origin + part.start)
                continue
            staged = self._staging.allocate(aligned(len(part)))
            pointers.append(staged.pointer)
            held.append(staged)
            ends = [
                (staged.block.buffer, staged.part.start),
                (allocation.block.buffer, allocation.part.start + origin + part.start),
            ]
            (source, source_offset), (target, target_offset) = ends if upload else ends[::-1]
            copies.append((source, target, source_offset, target_offset, len(part)))
        return pointers

    def _record_copies(self, copies: tuple[_Copy, ...]) -> Commands:
        """Without copies, it is the barrier that orders a recording against other work."""
        with self._queue.record() as commands:
            full_barrier(commands.handle)
            for buffers, group in itertools.groupby(copies, lambda copy: copy[:2]):
                regions = ffi.new("VkBufferCopy[]", [copy[2:] for copy in group])
                lib.vkCmdCopyBuffer(commands.handle, *buffers, len(regions), regions)
            if copies:
                full_barrier(commands.handle)
        return commands

    def _copy_back(self, transfer: Transfer, source: int) -> None:
        tensor, part = transfer.tensor, transfer.part
        totals.bytes_from_device += len(part)
        if transfer.strided:
            elements = self._side.view(source, len(part)).view(tensor.dtype)
            first = -part.start // tensor.element_size()
            # A plain alias, which takes the bytes as they are even if the tensor has the negative
            # bit, and leaves its version as AOTAutograd sets it.
            layout = tensor.shape, tensor.stride()
            alias = elements.new_empty(0).set_(
                tensor.untyped_storage(), tensor.storage_offset(), *layout
            )
            alias.copy_(elements.as_strided(*layout, first))
        else:
            self._side.copy(tensor.data_ptr() + part.start, source, len(part))


def _read_status(status: Allocation, kernels: Sequence[Kernel], failures: Failures) -> None:
    words = (ctypes.c_uint32 * len(kernels)).from_address(status.pointer)
    pairs = zip(kernels, words, strict=True)
    failures.found += [failed_check(kernel, word) for kernel, word in pairs if word][:1]
