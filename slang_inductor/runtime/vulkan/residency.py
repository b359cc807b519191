"""Tensors whose content stays on the device between calls."""

import collections
import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from slang_inductor.runtime.vulkan.device import VulkanDevice
from slang_inductor.runtime.vulkan.memory import Allocation
from slang_inductor.runtime.vulkan.transport import Transfer


@dataclass
class _Saved:
    """Stands in for a storage, which holds nothing until `fetch`."""

    device: VulkanDevice
    part: range
    allocation: Allocation
    origin: int
    storage: weakref.ref


_saved: dict[int, _Saved] = {}
_may_save = True


def may_save() -> bool:
    """Saved-tensor hooks read what they are given."""
    return _may_save and torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def save(device: VulkanDevice, transfer: Transfer) -> None:
    """Takes the place of the transfer, for as long as the tensor's storage lives."""
    storage = transfer.tensor.untyped_storage()
    key = id(storage)
    reference = weakref.ref(storage, lambda _, saved=_saved: saved.pop(key, None))  # type: ignore[misc]
    _saved[key] = _Saved(device, transfer.part, transfer.allocation, transfer.origin, reference)


def saved_place(tensor: torch.Tensor) -> tuple[Allocation, int] | None:
    if (saved := _saved.get(id(tensor.untyped_storage()))) is None:
        return None
    return saved.allocation, saved.origin + int(tensor.storage_offset()) * tensor.element_size()


def fetch(tensors: Iterable[torch.Tensor]) -> None:
    """Gives those that were left on the device their content."""
    if _saved:
        _fetch({id(tensor.untyped_storage()) for tensor in tensors})


def stop_saving() -> None:
    """For when something other than our own backward will read saved tensors."""
    global _may_save
    _may_save = False
    _fetch(set(_saved))


def _fetch(keys: set[int]) -> None:
    transfers = collections.defaultdict(list)
    for key in keys:
        if (saved := _saved.get(key)) and (storage := saved.storage()) is not None:
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            transfers[saved.device].append(
                Transfer(whole, saved.part, saved.allocation, saved.origin)
            )
    for device, downloads in transfers.items():
        with device.turn():
            device.transport.run((), None, downloads)
    for key in keys:
        _saved.pop(key, None)


class Weight:
    """The device's copy of a parameter, and the state of the parameter that it is a copy of."""

    def __init__(self, parameter: torch.Tensor, extent: range, allocation: Allocation) -> None:
        self.extent, self.allocation = extent, allocation
        self._storage = weakref.ref(parameter.untyped_storage())
        self._state = parameter.data_ptr(), parameter._version
        self.stale = False

    def mirrors(self, parameter: torch.Tensor, extent: range) -> bool:
        return (
            not self.stale
            and self._storage() is parameter.untyped_storage()
            and self._state == (parameter.data_ptr(), parameter._version)
            and self.extent == extent
        )


# By parameter and device. Graphs own them, so that all graphs of a model share one copy.
_weights: weakref.WeakValueDictionary[tuple[int, VulkanDevice], Weight] = (
    weakref.WeakValueDictionary()
)


def can_stay(tensor: torch.Tensor) -> bool:
    """Buffers such as BatchNorm's statistics, and inference tensors, change with no new version."""
    return isinstance(tensor, torch.nn.Parameter) and not tensor.is_inference()


def weight(
    device: VulkanDevice, parameter: torch.Tensor, extent: range, uploads: list[Transfer]
) -> Weight:
    """Adds to `uploads` if the copy is new. It counts as stale until the caller has run them."""
    key = id(parameter), device
    if (known := _weights.get(key)) and known.mirrors(parameter, extent):
        return known
    _watch_optimizers()
    _weights[key] = new = Weight(parameter, extent, device.lasting.allocate(extent.stop))
    new.stale = True
    uploads.append(Transfer(parameter, extent, new.allocation, 0))
    return new


@functools.cache
def _watch_optimizers() -> None:
    """Fused optimizers change parameters and leave their versions."""

    @torch.compiler.disable
    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for (parameter, _device), known in list(_weights.items()):
            known.stale |= parameter in stepped

    register_optimizer_step_post_hook(after_step)
