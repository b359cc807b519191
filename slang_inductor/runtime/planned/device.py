"""A device with memory of its own, opened for the tensors of the CPU or of one CUDA device."""

import abc
import atexit
import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch

from slang_inductor.description import Description
from slang_inductor.errors import DeviceError, TargetError
from slang_inductor.runtime.device import Device
from slang_inductor.runtime.planned import memory
from slang_inductor.runtime.planned.failures import Failures
from slang_inductor.runtime.planned.interface import Block, Entry, MemoryUse, Queue, Stopwatch
from slang_inductor.runtime.planned.lock import DeviceLock
from slang_inductor.runtime.planned.recording import Recording
from slang_inductor.runtime.planned.sides import Side
from slang_inductor.runtime.planned.transport import Job, Transfer, Transport

_Result = TypeVar("_Result")
_WORK_FOR_A_PROCESSOR = 1 << 26


class PlannedDevice(Device):
    """Its queue, pools and transport are for use within `exclusively`."""

    api: ClassVar[str]
    """The graphics API's name, for messages."""
    may_reorder_doubles: ClassVar[bool] = False
    """Whether the API lets a driver add them in another order. SPIR-V's decorations forbid that."""

    def __init__(
        self,
        description: Description,
        queue: Queue,
        side: Side,
        allocation_limit: int,
        reads_staging: bool,
    ) -> None:
        """`reads_staging` says whether the host reads staging memory at full speed."""
        super().__init__(description, side.torch_device)
        self.queue, self.side = queue, side
        self.allocation_limit = allocation_limit // memory.ALIGNMENT * memory.ALIGNMENT
        self._pools: list[memory.Pool] = []
        self.heaps = self.new_pool(self.drain, "heaps")
        # What outlives a call has its own pool, so that it never pins a large heap.
        self.lasting = self.new_pool(self.drain, "heaps")
        self.staging = self.new_pool(self.drain, "staging")
        self.results = self.staging if reads_staging else self.new_pool(self.drain, "results")
        self.transport = Transport(queue, side, self.staging, self.results)
        self._lock = DeviceLock(self._recover)
        self._process = os.getpid()
        self._wants_trim = False
        atexit.register(self._at_exit)

    @abc.abstractmethod
    def _allocate_block(self, use: MemoryUse, size: int) -> Block:
        """Raises torch.OutOfMemoryError if there is no room."""

    @abc.abstractmethod
    def _new_stopwatch(self) -> Stopwatch: ...

    @abc.abstractmethod
    def create_pipeline(self, binary: bytes, whole_subgroups: bool) -> Any:
        """It checks nothing. `whole_subgroups` asks for full ones of the described size."""

    def redescribe(self, description: Description) -> None:
        """For a device that has run nothing but probes."""
        Device.__init__(self, description, self.torch_device)

    def new_pool(self, drain: Callable[[], None], use: MemoryUse) -> memory.Pool:
        create = functools.partial(self._allocate_block, use)
        new_block = functools.partial(self._new_block, create)
        self._pools.append(memory.Pool(new_block, drain, self.allocation_limit))
        return self._pools[-1]

    def _new_block(self, create: Callable[[int], Block], size: int) -> Block:
        with contextlib.suppress(torch.OutOfMemoryError):
            return create(size)
        self._trim()
        self.side.free_spare_memory()
        try:
            return create(size)
        except torch.OutOfMemoryError:
            raise torch.OutOfMemoryError(
                f"{self.name} has no room for {size:,} more bytes, beside the "
                f"{self.reserved:,} that Slang kernels hold. Use smaller tensors."
            ) from None

    @property
    def most_work(self) -> int:
        """Of one submit. Drivers reset a GPU after two seconds, and a slow one takes a quarter."""
        return self.description.processors * _WORK_FOR_A_PROCESSOR

    @property
    def reserved(self) -> int:
        return sum(pool.reserved for pool in self._pools)

    def record(self, entries: Sequence[Entry], table_bytes: int) -> Recording:
        room = self.exclusively(self.lasting.allocate, table_bytes)
        return self.exclusively(Recording, self.queue, entries, room)

    @functools.cached_property
    def stopwatch(self) -> Stopwatch:
        return self._new_stopwatch()

    def exclusively(self, action: Callable[..., _Result], *arguments: Any) -> _Result:
        """Calls it while the device is this thread's, with its stream after the earlier users."""
        self.check_process()
        result: _Result = self.side.selected(self._lock.take, self._on_stream, action, arguments)
        if self._wants_trim:
            self.trim()
        return result

    def locked(self, action: Callable[..., _Result], *arguments: Any) -> _Result:
        """`exclusively`, for an action that involves no tensor of torch's side."""
        self.check_process()
        return self._lock.take(action, *arguments)

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise TargetError(
                f"{self.api} does not survive a fork. Start the process with 'spawn'."
            )

    def _on_stream(self, action: Callable[..., _Result], arguments: Sequence[Any]) -> _Result:
        self.side.enter()
        result = action(*arguments)
        self.side.leave()
        return result

    def _recover(self) -> None:
        self.queue.recover()
        self.side.recover()
        for pool in self._pools:
            pool.recover()

    def run(
        self, uploads: Sequence[Transfer], job: Job | None, downloads: Sequence[Transfer]
    ) -> None:
        self.exclusively(self.transport.run, uploads, job, downloads)

    def raise_failure(self, failures: Failures, through: int) -> None:
        """Waits for that submit, and raises the first of the failures that are known by then."""
        self.check_process()
        if through and self.side.asynchronous:
            self.queue.wait(through)
        self._lock.take(self.queue.retire)
        if failures.awaited == through:
            failures.awaited = 0
        failures.raise_first()

    def trim(self) -> None:
        """Gives idle memory back to the driver, now or when the device is next free."""
        self._wants_trim = os.getpid() == self._process and not self.queue.lost
        if self._wants_trim:
            self._lock.take_if_free(self._trim)

    def _trim(self) -> None:
        self._wants_trim = False
        self.drain()
        for pool in self._pools:
            pool.trim()

    def drain(self) -> None:
        self.queue.wait(self.queue.submitted)
        self.side.drain()
        self.transport.forget_blocks()
        self.queue.retire()

    def _at_exit(self) -> None:
        """A driver that unloads under running work crashes."""
        if os.getpid() == self._process:
            with contextlib.suppress(DeviceError):
                self._lock.take(self._finish_work)

    def _finish_work(self) -> None:
        self.queue.wait(self.queue.submitted)
        self.queue.retire()
