"""Torch's side of a Vulkan device: how its tensors are copied, and how the two take turns."""

import abc
import ctypes
from typing import Any

import torch

from slang_inductor.runtime.vulkan.queue import Queue

# From here on, torch's threads beat one memmove.
_PARALLEL_COPY_BYTES = 1 << 20


class Side(abc.ABC):
    asynchronous: bool

    def check_usable(self) -> None:  # noqa: B027
        """Raises if this thread may not use the device now."""

    def enter(self) -> None:  # noqa: B027
        """Orders what this thread does next after all earlier uses of the device's memory."""

    def leave(self) -> None:  # noqa: B027
        """Marks the end of this thread's uses."""

    def recover(self) -> None:  # noqa: B027
        """Marks the end of the uses of a thread that never reached `leave`."""

    def drain(self) -> None:  # noqa: B027
        """Waits until this side uses none of the device's memory."""

    def finish(self) -> None:  # noqa: B027
        """Waits for all of this side's work, even what no `leave` has marked."""

    def hand_over(self) -> tuple[Any, int] | None:  # noqa: B027
        """Returns the semaphore and value that the next submit must wait for, if any."""

    @abc.abstractmethod
    def take_back(self, number: int) -> None:
        """Orders what follows after that submit."""

    @abc.abstractmethod
    def copy(self, target: int, source: int, size: int) -> None: ...

    @abc.abstractmethod
    def view(self, pointer: int, size: int) -> torch.Tensor:
        """The memory as a tensor of bytes, which does not own it."""


class HostSide(Side):
    asynchronous = False

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def take_back(self, number: int) -> None:
        self._queue.wait(number)

    def copy(self, target: int, source: int, size: int) -> None:
        if size < _PARALLEL_COPY_BYTES:
            ctypes.memmove(target, source, size)
        else:
            self.view(target, size).copy_(self.view(source, size))

    def view(self, pointer: int, size: int) -> torch.Tensor:
        return torch.frombuffer((ctypes.c_char * size).from_address(pointer), dtype=torch.uint8)
