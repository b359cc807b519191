"""Gathers launches into few submits. The host waits only when it reads, or is far ahead.

All work runs in the order of its commands, with a barrier between any two. So memory can be lent
again as soon as it is dropped: whatever uses it next runs after all that used it before.
"""

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from slang_inductor.ir import Kernel
from slang_inductor.planning.submits import cut
from slang_inductor.runtime.device import failed_check
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.failures import Failures, this_thread
from slang_inductor.runtime.planned.interface import Block, Commands, Copy, Entry, Stopwatch
from slang_inductor.runtime.planned.memory import Allocation, rounded
from slang_inductor.stats import totals

# After a wait the device is idle, so the first submit is short. Each is then twice the last.
_FEWEST_LAUNCHES, _MOST_LAUNCHES = 8, 64
_MOST_IN_FLIGHT = 16
LONG_SERIES = 16
_TABLE_BYTES = 128 << 10
_STAGED_BYTES = 16 << 20
_REMEMBERED_RECORDINGS = 512
GRID, _ADDRESS = struct.Struct("3I4x"), struct.Struct("Q")


@dataclass(frozen=True, eq=False)
class Command:
    """What a recording holds of a launch, or of many. The rest is in its part of the table."""

    entries: tuple[Entry, ...]
    table_bytes: int
    checked: tuple[tuple[Kernel, int], ...] = ()
    """The kernels that have a status word, and the bytes at which their addresses belong."""

    @classmethod
    def single(
        cls,
        pipeline: Any,
        table_bytes: int,
        grid: tuple[int, int, int] | None,
        checked: tuple[tuple[Kernel, int], ...] = (),
        after_barrier: bool = True,
    ) -> "Command":
        """A grid that is None ends the part, as `GRID`."""
        entry = Entry(pipeline, after_barrier, 0, grid, table_bytes - GRID.size)
        return cls((entry,), table_bytes, checked)

    @classmethod
    def of_all(cls, commands: Sequence["Command"]) -> "Command":
        """Like any command, it starts with a barrier."""
        entries, checked, start = list[Entry](), list[tuple[Kernel, int]](), 0
        for command in commands:
            entries += [
                Entry(pipeline, barrier, start + arguments, grid, start + grid_offset)
                for pipeline, barrier, arguments, grid, grid_offset, _ in command.entries
            ]
            checked += [(kernel, start + at) for kernel, at in command.checked]
            start += command.table_bytes
        return cls((entries[0]._replace(after_barrier=True), *entries[1:]), start, tuple(checked))


_Queued = tuple[Command, bytes, Failures | None]


def _fits(batch: list[_Queued]) -> bool:
    size = sum(len(arguments) for _, arguments, _ in batch)
    return size <= _TABLE_BYTES and sum(len(each[0].checked) for each in batch) <= _MOST_LAUNCHES


class _Slot:
    """The host's memory for one submit in flight."""

    def __init__(self, table: Allocation, words: Allocation) -> None:
        self.table = table
        self.status_address = words.address
        self.words = (ctypes.c_uint32 * (_MOST_LAUNCHES + 2)).from_address(words.pointer)
        ctypes.memset(words.pointer, 0, len(words.part))
        self.words[-1] = 1
        receipt = words.part.start + 4 * _MOST_LAUNCHES
        self.signing = Copy(words.block, words.block, receipt + 4, receipt, 4)
        """The submit copies a one over the receipt, which proves that it ran."""
        self.number = 0
        self.checks: list[tuple[Kernel, Failures]] = []
        self._memory = words

    def report(self) -> None:
        """Its submit must have run."""
        for at, (kernel, failures) in enumerate(self.checks):
            if self.words[at]:
                failures.found.append(failed_check(kernel, self.words[at]))
                self.words[at] = 0
        self.checks = []


class LaunchStream:
    def __init__(self, device: PlannedDevice) -> None:
        self._device, self._queue = device, device.queue
        self._queued: list[_Queued] = []
        self._submit_at, self._work_left = _FEWEST_LAUNCHES, device.most_work
        self._in_doubt: tuple[_Slot, list[_Queued]] | None = None
        self._recording = functools.lru_cache(_REMEMBERED_RECORDINGS)(self._record)
        self._table = device.exclusively(device.lasting.allocate, _TABLE_BYTES)
        self._slots = [device.exclusively(self._new_slot) for _ in range(_MOST_IN_FLIGHT)]
        self._turn = 0
        self._timed: list[float] | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._stop_gathering)

    def _new_slot(self) -> _Slot:
        allocate = self._device.staging.allocate
        return _Slot(allocate(_TABLE_BYTES), allocate(4 * (_MOST_LAUNCHES + 2)))

    def _stop_gathering(self) -> None:
        """Each launch then meets the error at once."""
        self._submit_at = 0

    def launch(self, command: Command, arguments: bytes, work: int) -> None:
        totals.launches += 1
        self._queued.append((command, arguments, self._failures() if command.checked else None))
        self._work_left -= work
        if len(self._queued) >= self._submit_at or self._work_left < 0 or self._queue.lost:
            self._device.exclusively(self._submit)
            self._submit_at = min(2 * self._submit_at, _MOST_LAUNCHES)

    def joined(self, launches: Sequence[tuple[Command, int]]) -> list[Command]:
        """As few commands as each fit one submit. A launch comes with its work."""
        limits = _TABLE_BYTES, _MOST_LAUNCHES, self._device.most_work
        needs = [(each.table_bytes, len(each.checked), work) for each, work in launches]
        return [Command.of_all([launches[at][0] for at in part]) for part in cut(needs, limits)]

    def replay(self, commands: Sequence[Command], table: bytes, work: int) -> None:
        """A long series has submits to itself, so that no other launch changes its recording."""
        if len(commands) == 1 and len(commands[0].entries) < LONG_SERIES:
            totals.launches += len(commands[0].entries) - 1
            self.launch(commands[0], table, work)
        else:
            self._device.exclusively(self._replay, commands, table)

    def _replay(self, commands: Sequence[Command], table: bytes) -> None:
        self._submit()
        for command in commands:
            totals.launches += len(command.entries)
            own, table = table[: command.table_bytes], table[command.table_bytes :]
            self._queued.append((command, own, self._failures() if command.checked else None))
            self._submit()

    def _failures(self) -> Failures:
        return this_thread.caller.failures_on(self)

    def synchronize(self) -> None:
        self._finish(self._device.exclusively(self._submit))

    def drain(self) -> None:
        """For a pool that gives memory back. The device must be this thread's."""
        self._submit()
        self._device.drain()

    def upload(self, source: int, target: Block, offset: int, size: int) -> None:
        """The host's memory is free again when this returns."""
        for done in range(0, size, _STAGED_BYTES):
            piece = min(size - done, _STAGED_BYTES)
            self._device.exclusively(self._upload, source + done, target, offset + done, piece)
        totals.bytes_to_device += size

    def _upload(self, source: int, target: Block, offset: int, size: int) -> None:
        self._queue.retire()
        staged = self._device.staging.allocate(size)
        self._device.side.copy(staged.pointer, source, size)
        self._submit([Copy(staged.block, target, staged.part.start, offset, size)])
        self._queue.afterwards([staged].clear)

    def download(self, target: int, source: Block, offset: int, size: int) -> None:
        for done in range(0, size, _STAGED_BYTES):
            piece = min(size - done, _STAGED_BYTES)
            staged, number = self._device.exclusively(self._download, source, offset + done, piece)
            self._finish(number)
            staged.block.refresh(staged.part)
            self._device.side.copy(target + done, staged.pointer, piece)
        totals.bytes_from_device += size

    def _download(self, source: Block, offset: int, size: int) -> tuple[Allocation, int]:
        staged = self._device.results.allocate(size)
        number = self._submit([Copy(source, staged.block, offset, staged.part.start, size)])
        self._queue.afterwards([staged].clear)  # The wait may be interrupted.
        return staged, number

    def seconds(self, run: Callable[[], None]) -> float:
        """The device's time for the launches of `run`, without the gaps between their submits."""
        self.synchronize()
        self._timed = times = list[float]()
        try:
            run()
            self._device.exclusively(self._submit)
        finally:
            self._timed = None
        return sum(times)

    def _finish(self, number: int) -> None:
        """Waits, while other threads may go on, and raises this thread's first failed check."""
        self._queue.wait(number)
        self._submit_at = _FEWEST_LAUNCHES
        self._device.exclusively(self._report, number)
        self._failures().raise_first()

    def _report(self, number: int) -> None:
        self._queue.retire()
        for slot in sorted((s for s in self._slots if s.checks), key=lambda slot: slot.number):
            if slot.number <= number:
                slot.report()

    def _submit(self, then: Sequence[Copy] = ()) -> int:
        """Submits all launches, and then the copies. Returns the number to wait for."""
        if self._in_doubt:
            self._settle(*self._in_doubt)
        waiting, self._work_left = len(self._queued), self._device.most_work
        while waiting:
            batch = self._queued[: min(waiting, _MOST_LAUNCHES)]
            while not _fits(batch):
                batch.pop()
            waiting -= len(batch)
            stopwatch = None if self._timed is None else self._device.stopwatch
            self._submit_batch(batch, () if waiting else then, stopwatch)
            if stopwatch and self._timed is not None:
                self._queue.wait(self._queue.submitted)
                self._timed.append(stopwatch.seconds())
            then = then if waiting else ()
        if then:
            self._queue.submit([self._device.transport.copy_commands(tuple(then))], None)
            totals.submits += 1
        return self._queue.submitted

    def _submit_batch(
        self, batch: list[_Queued], then: Sequence[Copy], stopwatch: Stopwatch | None
    ) -> None:
        self._turn = (self._turn + 1) % _MOST_IN_FLIGHT
        slot, table = self._slots[self._turn], self._table
        self._queue.wait(slot.number)
        self._queue.retire()
        slot.report()
        commands, arguments, failures = zip(*batch, strict=True)
        content = b"".join(self._with_status(slot, batch) if any(failures) else arguments)
        ctypes.memmove(slot.table.pointer, content, len(content))
        ends = slot.table.block, table.block, slot.table.part.start, table.part.start
        copying = self._device.transport.copy_commands
        recorded = [
            copying((Copy(*ends, rounded(len(content), 1)), slot.signing)),
            self._record(commands, stopwatch) if stopwatch else self._recording(commands),
            copying(tuple(then)),
        ]
        slot.words[_MOST_LAUNCHES] = 0
        self._in_doubt = slot, batch
        slot.number = self._queue.submit(recorded, None)
        del self._queued[: len(batch)]
        self._in_doubt = None
        totals.submits += 1

    def _settle(self, slot: _Slot, batch: list[_Queued]) -> None:
        """After an interrupt all work has run, and the receipt says if the batch was part."""
        if slot.words[_MOST_LAUNCHES] and self._queued and self._queued[0] is batch[0]:
            del self._queued[: len(batch)]
        self._in_doubt = None

    @staticmethod
    def _with_status(slot: _Slot, batch: list[_Queued]) -> list[bytearray]:
        parts = [bytearray(arguments) for _, arguments, _ in batch]
        for part, (command, _, failures) in zip(parts, batch, strict=True):
            for kernel, at in command.checked:
                assert failures is not None
                _ADDRESS.pack_into(part, at, slot.status_address + 4 * len(slot.checks))
                slot.checks.append((kernel, failures))
        return parts

    def _record(self, commands: Sequence[Command], stopwatch: Stopwatch | None = None) -> Commands:
        """The copy of the table, which comes before it, ends with a barrier."""
        first, *rest = Command.of_all(commands).entries
        entries, table = [first._replace(after_barrier=False), *rest], self._table
        return self._queue.record_dispatches(entries, table.block, table.part.start, stopwatch)
