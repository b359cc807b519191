"""A Direct3D device's one queue: its command lists, its submits and its fence."""

import collections
import ctypes
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from slang_inductor.errors import DeviceError
from slang_inductor.runtime.d3d12 import api
from slang_inductor.runtime.d3d12.api import ComObject
from slang_inductor.runtime.d3d12.commands import ListWriter, Timer
from slang_inductor.runtime.planned.interface import Block, Copy, Entry, Queue

_REMOVED = 2**64 - 1  # What a fence reads then.


@dataclass
class _List:
    commands: ComObject
    used: list[ComObject]
    last_submit: int = 0


class CommandLists:
    """A list must finish before it is submitted again, so the same work may have several."""

    def __init__(self, write: Callable[[ComObject], list[ComObject]]) -> None:
        self.write, self.lists = write, list[_List]()


class Direct3DQueue(Queue):
    def __init__(self, device: ComObject, writer: ListWriter, polls: bool) -> None:
        """Polling would slow a software device."""
        super().__init__()
        self._device, self._writer, self._polls = device, writer, polls
        wanted = api.new("COMMAND_QUEUE_DESC", Type=api.COMMAND_LIST_TYPE_COMPUTE)
        self._queue = device.create("CreateCommandQueue", "ID3D12CommandQueue", wanted)
        self._fence = device.create("CreateFence", "ID3D12Fence", 0, 0)
        # Each number is drawn once, even if an interrupt hides whether its submit happened.
        self._numbers = itertools.count(1)
        self._in_flight: collections.deque[tuple[int, list[_List]]] = collections.deque()

    def new_timer(self) -> Timer:
        self._queue.checked("GetTimestampFrequency", frequency := ctypes.c_uint64())
        return Timer(self._device, frequency.value)

    def record_copies(self, copies: Sequence[Copy]) -> CommandLists | None:
        """Each list ends with barriers, so a barrier alone needs none."""
        return CommandLists(functools.partial(self._writer.copy, copies=copies)) if copies else None

    def record_dispatches(
        self, entries: Sequence[Entry], table: Block, start: int, stopwatch: Timer | None = None
    ) -> CommandLists:
        write = self._writer.dispatch
        return CommandLists(lambda commands: write(commands, entries, table, start, stopwatch))

    def _idle_list(self, work: CommandLists, completed: int, number: int) -> _List:
        idle = next((each for each in work.lists if each.last_submit <= completed), None)
        if idle is None:
            create, kind = self._device.create, api.COMMAND_LIST_TYPE_COMPUTE
            memory = create("CreateCommandAllocator", "ID3D12CommandAllocator", kind)
            commands = create(
                "CreateCommandList", "ID3D12GraphicsCommandList", 0, kind, memory, None
            )
            idle = _List(commands, [memory, *work.write(commands)])
            commands.checked("Close")
            work.lists.append(idle)
        idle.last_submit = number
        return idle

    def submit(self, commands: Sequence[CommandLists | None], after: Any) -> int:
        completed, number = self.completed(), next(self._numbers)
        lists = [self._idle_list(each, completed, number) for each in commands if each]
        self._in_flight.append((number, lists))
        if addresses := [each.commands.address for each in lists]:
            listed = (ctypes.c_uint64 * len(lists))(*addresses)
            self._queue.call("ExecuteCommandLists", len(lists), listed)
        if api.failed(result := self._queue.call("Signal", self._fence, number)):
            self.completed()
            api.check(result, "Signal")
        self.submitted = number
        return number

    def completed(self) -> int:
        value = self._fence.call("GetCompletedValue")
        if value == _REMOVED and not self.lost:
            self.lost = api.removal(self._device.call("GetDeviceRemovedReason") & 0xFFFFFFFF)
        if self.lost:
            raise DeviceError(*self.lost.args)
        return value

    def wait(self, number: int) -> None:
        end = time.perf_counter() + self.polling_seconds
        while (completed := self.completed()) < number:
            if not self._polls or time.perf_counter() > end:
                # With no event this blocks. It does for one submit at a time, so Ctrl-C is seen.
                self._fence.checked("SetEventOnCompletion", completed + 1, None)

    def retire(self) -> None:
        completed = self.completed()
        while self._in_flight and self._in_flight[0][0] <= completed:
            self._in_flight.popleft()
        super().retire()
