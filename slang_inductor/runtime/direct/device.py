"""A device whose kernels take the addresses of torch's own tensors."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import torch

from slang_inductor.codegen.generate import Dispatch
from slang_inductor.runtime.device import Device

Run = Callable[[Sequence[int], tuple[Any, ...]], None]
"""Takes the addresses of the buffers, then the sizes and scalars."""


class DirectDevice(Device):
    @abc.abstractmethod
    def bind(self, function: Any, dispatch: Dispatch, groups: int, elements: int) -> Run:
        """Does all of a launch's work that does not depend on its arguments."""

    @abc.abstractmethod
    def bind_packed(
        self, function: Any, grid: Sequence[int], block: Sequence[int], elements: int
    ) -> Callable[[bytes], None]:
        """The same for arguments that the caller packs, and for any current device."""

    @abc.abstractmethod
    def seconds(
        self, run: Callable[[], None], prepare: Callable[[], None], repeats: int
    ) -> list[float]: ...

    def scratch(self, size: int) -> torch.Tensor | torch.UntypedStorage:
        """Bytes that may be dropped as soon as the launches that use them are made."""
        return torch.empty(size, dtype=torch.uint8, device=self.torch_device)

    @property
    def can_wait(self) -> bool:
        return True
