"""Torch's side of a device: how its tensors are copied, and how its work and ours are ordered."""

import abc
import ctypes
from collections.abc import Callable
from typing import Any

import torch

from slang_inductor.runtime.planned.interface import Queue

# From here on, torch's threads beat one memmove.
_PARALLEL_COPY_BYTES = 1 << 20


class Side(abc.ABC):
    torch_device: torch.device
    asynchronous: bool
    """Whether its work runs behind the host, as on a CUDA stream."""
    is_host = False
    """Whether its tensors are in the host's memory."""
    workarounds: tuple[str, ...] = ()

    def selected(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Calls it with torch's device as the current one, or raises if that cannot be used now."""
        return action(*arguments)

    def enter(self) -> None:  # noqa: B027
        """Orders what this thread does next after all earlier uses of the device's memory."""

    def leave(self) -> None:  # noqa: B027
        """Marks the end of this thread's uses."""

    def recover(self) -> None:  # noqa: B027
        """Marks the end of the uses of a thread that never reached `leave`."""

    def drain(self) -> None:  # noqa: B027
        """Waits until this side uses none of the device's memory."""

    def free_spare_memory(self) -> None:  # noqa: B027
        """Gives back what torch only caches of the memory for which the two compete."""

    def finish(self) -> None:  # noqa: B027
        """Waits for all of this side's work, even what no `leave` has marked."""

    def hand_over(self) -> Any:  # noqa: B027
        """Returns what the next submit must wait for, if anything."""

    @abc.abstractmethod
    def take_back(self, number: int) -> None:
        """Orders what follows after that submit."""

    @abc.abstractmethod
    def copy(self, target: int, source: int, size: int) -> None: ...

    def read(self, tensor: torch.Tensor, part: range, target: int) -> None:
        """`part` counts bytes from the tensor's first element."""
        self.copy(target, tensor.data_ptr() + part.start, len(part))

    def write(self, tensor: torch.Tensor, part: range, source: int) -> None:
        self.copy(tensor.data_ptr() + part.start, source, len(part))

    @abc.abstractmethod
    def view(self, pointer: int, size: int) -> torch.Tensor:
        """The memory as a tensor of bytes, which does not own it."""


class HostSide(Side):
    torch_device = torch.device("cpu")
    asynchronous = False
    is_host = True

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
