"""Copies in, a recording, and copies out: one submit, unless the recording is long."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from slang_inductor.ir import Kernel
from slang_inductor.runtime.device import failed_check
from slang_inductor.runtime.planned.failures import Failures
from slang_inductor.runtime.planned.interface import Copy, Queue, Stopwatch
from slang_inductor.runtime.planned.memory import Allocation, Pool, aligned
from slang_inductor.runtime.planned.recording import Recording
from slang_inductor.runtime.planned.sides import Side
from slang_inductor.stats import totals

_REMEMBERED_COPIES = 256
# Each submit in flight holds staging memory. The host waits only when it is this far ahead.
_MOST_IN_FLIGHT = 64


class Transfer(NamedTuple):
    """`part` counts bytes from the tensor's first element, which belongs at `origin`."""

    tensor: torch.Tensor
    part: range
    allocation: Allocation
    origin: int
    strided: bool = False
    """Whether the bytes between the tensor's elements belong to others. `part` is all of it."""


class Job(NamedTuple):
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

    def __init__(self, queue: Queue, side: Side, staging: Pool, results: Pool) -> None:
        self._queue, self._side, self._staging, self._results = queue, side, staging, results
        self.copy_commands = functools.lru_cache(_REMEMBERED_COPIES)(queue.record_copies)

    def forget_blocks(self) -> None:
        self.copy_commands.cache_clear()

    def run(
        self, uploads: Sequence[Transfer], job: Job | None, downloads: Sequence[Transfer]
    ) -> None:
        queue, side = self._queue, self._side
        if side.asynchronous and queue.submitted > _MOST_IN_FLIGHT:
            queue.wait(queue.submitted - _MOST_IN_FLIGHT)
        queue.retire()
        # All staging memory comes first, since growing a pool may wait for the queue.
        held: list[object] = [job]
        before: list[Copy] = []
        after: list[Copy] = []
        status = self._status_words(len(job.checked)) if job and job.checked else None
        results: list[Allocation] = []
        targets = self._reach(uploads, before, held, upload=True)
        sources = self._reach(downloads, after, results, upload=False)
        held += results
        # The table is staged last, and has a command buffer of its own. The other copies then keep
        # their places, and their recording, whether or not the table has changed.
        table = job.table(status.address if status else 0) if job else b""
        update = self._stage_table(job.recording, table, held) if job else ()
        submits = [[each] for each in job.recording.submits] if job else []
        if job and job.timing:
            submits = [[job.recording.timed_by(job.timing[0])]]
        if job or before or after:
            # Copies bring their own barriers. With none, an empty list stands for one barrier.
            leading = [copies for copies in (update, tuple(before)) if copies] or [()]
            submits = submits or [[]]
            submits[0][:0] = map(self.copy_commands, leading)
            submits[-1].append(self.copy_commands(tuple(after)))

        for (tensor, part, *_), target in zip(uploads, targets, strict=True):
            side.read(tensor, part, target)
            totals.bytes_to_device += len(part)
        if submits:
            if job:
                job.recording.table_content = b""  # Unknown, if this is interrupted.
            number = queue.submit(submits[0], side.hand_over())
            for commands in submits[1:]:
                number = queue.submit(commands, None)
            if job:
                job.recording.table_content = table
            totals.submits += len(submits)
            queue.afterwards(held.clear)
            if job and job.failures and status:
                report = functools.partial(_read_status, status, job.checked, job.failures)
                queue.afterwards(report)
                job.failures.awaited = number
            side.take_back(number)
            if job and job.timing:
                stopwatch, seconds = job.timing
                queue.wait(number)
                seconds.append(stopwatch.seconds())
        for staged in results:
            staged.block.refresh(staged.part)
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
    ) -> tuple[Copy, ...]:
        """The copy that brings the recording's table up to date, unless it already is."""
        if content == recording.table_content:
            return ()
        staged, table = self._staging.allocate(len(content)), recording.table
        ctypes.memmove(staged.pointer, content, len(content))
        held.append(staged)
        return (Copy(staged.block, table.block, staged.part.start, table.part.start, len(content)),)

    def _reach(
        self, transfers: Sequence[Transfer], copies: list[Copy], held: list[Any], upload: bool
    ) -> list[int]:
        """Where torch's side finds the first byte of each transfer."""
        pointers = []
        for _, part, allocation, origin, _ in transfers:
            if allocation.pointer:
                pointers.append(allocation.pointer + origin + part.start)
                continue
            staged = (self._staging if upload else self._results).allocate(aligned(len(part)))
            pointers.append(staged.pointer)
            held.append(staged)
            ends = [
                (staged.block, staged.part.start),
                (allocation.block, allocation.part.start + origin + part.start),
            ]
            (source, source_offset), (target, target_offset) = ends if upload else ends[::-1]
            copies.append(Copy(source, target, source_offset, target_offset, len(part)))
        return pointers

    def _copy_back(self, transfer: Transfer, source: int) -> None:
        tensor, part = transfer.tensor, transfer.part
        totals.bytes_from_device += len(part)
        if transfer.strided:
            elements = self._side.view(source, len(part)).view(tensor.dtype)
            first = -part.start // tensor.element_size()
            # A plain alias, which takes the bytes as they are even if the tensor has the negative
            # bit, and leaves its version as AOTAutograd sets it.
            layout = tensor.shape, tensor.stride()
            alias = elements.new_empty(0, device=tensor.device).set_(
                tensor.untyped_storage(), tensor.storage_offset(), *layout
            )
            alias.copy_(elements.as_strided(*layout, first))
        else:
            self._side.write(tensor, part, source)


def _read_status(status: Allocation, kernels: Sequence[Kernel], failures: Failures) -> None:
    words = (ctypes.c_uint32 * len(kernels)).from_address(status.pointer)
    pairs = zip(kernels, words, strict=True)
    failures.found += [failed_check(kernel, word) for kernel, word in pairs if word][:1]
