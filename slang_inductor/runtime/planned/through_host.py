"""CUDA tensors on a device that shares no memory with CUDA. They are copied through the host."""

from collections.abc import Callable
from typing import Any

import torch

from slang_inductor.errors import UnsupportedError
from slang_inductor.runtime.planned.interface import Queue
from slang_inductor.runtime.planned.sides import HostSide


def bytes_of(tensor: torch.Tensor, part: range) -> torch.Tensor:
    """An alias of the tensor's memory. `part` counts from its first element."""
    start = int(tensor.storage_offset()) * tensor.itemsize + part.start
    alias = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return alias.set_(tensor.untyped_storage(), start, (len(part),), (1,))


class ThroughHostSide(HostSide):
    """Torch makes each copy on the current stream, and waits for it. Pointers are the host's."""

    is_host = False
    workarounds = ("CUDA tensors are copied through the host",)

    def __init__(self, queue: Queue, torch_device: torch.device) -> None:
        super().__init__(queue)
        self.torch_device = torch_device

    def selected(self, action: Callable[..., Any], *arguments: Any) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "A CUDA graph cannot capture copies through the host. Use the cuda target."
            )
        return action(*arguments)

    def free_spare_memory(self) -> None:
        torch.cuda.empty_cache()

    def read(self, tensor: torch.Tensor, part: range, target: int) -> None:
        if part:
            self.view(target, len(part)).copy_(bytes_of(tensor, part))

    def write(self, tensor: torch.Tensor, part: range, source: int) -> None:
        if part:
            bytes_of(tensor, part).copy_(self.view(source, len(part)))
