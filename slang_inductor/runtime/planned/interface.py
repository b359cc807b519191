"""All that a graphics API must provide, beside the abstract methods of `PlannedDevice`."""

import abc
import collections
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from slang_inductor.errors import DeviceError

Commands = Any
"""Recorded work, which can be submitted many times. It is freed once it is dropped and has run."""
MemoryUse = Literal["heaps", "tensors", "staging", "results"]
"""Kernels use heaps, which torch's side should reach if it can, and tensors, which it need not.
The host writes staging memory, and reads results."""


class Block(abc.ABC):
    """One allocation of the driver's.

    Kernels reach it at `address`. Torch's side reaches it at `pointer`, unless that is 0.
    """

    address: int

    def __init__(self, size: int) -> None:
        self.size, self.pointer = size, 0

    @abc.abstractmethod
    def destroy(self) -> None: ...

    def refresh(self, part: range) -> None:  # noqa: B027
        """Lets the host see what a submit that has run wrote there, in memory for results."""


class Copy(NamedTuple):
    source: Block
    target: Block
    source_offset: int
    target_offset: int
    size: int


class Entry(NamedTuple):
    """One dispatch. Its offsets count bytes from the start of the table."""

    pipeline: Any
    after_barrier: bool
    arguments_offset: int
    grid: tuple[int, int, int] | None
    grid_offset: int = 0
    """Where three 32-bit counts of groups are, if `grid` is None."""
    starts_submit: bool = False
    """Whether the work before it is as much as one submit should have."""


class Stopwatch(abc.ABC):
    @abc.abstractmethod
    def seconds(self) -> float:
        """The device's time for the last dispatches that it was around. They must have run."""


class Queue(abc.ABC):
    """Submits have rising numbers, and run in order. Any thread may use `completed` and `wait`."""

    polling_seconds = 0.004
    """Before `wait` sleeps. A thread that has slept is slow to wake, and runs on a cold core."""

    def __init__(self) -> None:
        self.submitted = 0
        self.lost: DeviceError | None = None
        self._pending: collections.deque[tuple[int, Callable[[], None]]] = collections.deque()

    @abc.abstractmethod
    def record_copies(self, copies: Sequence[Copy]) -> Commands:
        """With barriers around them. With no copies, it is one barrier against all other work."""

    @abc.abstractmethod
    def record_dispatches(
        self, entries: Sequence[Entry], table: Block, start: int, stopwatch: Any = None
    ) -> Commands:
        """The table begins at that byte of the block."""

    @abc.abstractmethod
    def submit(self, commands: Sequence[Commands], after: Any) -> int:
        """Waits first for what `Side.hand_over` gave. Sets `submitted`, and returns that."""

    @abc.abstractmethod
    def completed(self) -> int:
        """The number of the last submit that has run."""

    @abc.abstractmethod
    def wait(self, number: int) -> None: ...

    def recover(self) -> None:
        """Waits for all work, even a submit that an interrupt kept from being counted."""
        self.wait(self.submit((), None))

    def afterwards(self, action: Callable[[], None]) -> None:
        """Has `retire` call `action` when all that is submitted so far has run."""
        self._pending.append((self.submitted, action))

    def retire(self) -> None:
        completed = self.completed() if self._pending else 0
        while self._pending and self._pending[0][0] <= completed:
            self._pending.popleft()[1]()
