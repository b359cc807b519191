"""Tensors that a forward saves, which stay on the device for as long as only its backward looks."""

import collections
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.memory import Allocation
from slang_inductor.runtime.planned.transport import Transfer


@dataclass
class _Saved:
    """Stands in for a storage, which holds nothing until `fetch`."""

    device: PlannedDevice
    part: range
    allocation: Allocation
    origin: int


# Not a WeakKeyDictionary, whose callback is Python: an interrupt there would leave the entry.
_saved: dict[weakref.ref[torch.UntypedStorage], _Saved] = {}
_may_save = True


def may_save() -> bool:
    """Saved-tensor hooks read what they are given."""
    return _may_save and torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def save(device: PlannedDevice, transfer: Transfer) -> None:
    """Takes the place of the transfer, for as long as the tensor's storage lives."""
    key = weakref.ref(transfer.tensor.untyped_storage(), _saved.pop)
    _saved[key] = _Saved(device, transfer.part, transfer.allocation, transfer.origin)


def saved_place(tensor: torch.Tensor) -> tuple[Allocation, int] | None:
    if (saved := _saved.get(weakref.ref(tensor.untyped_storage()))) is None:
        return None
    return saved.allocation, saved.origin + int(tensor.storage_offset()) * tensor.element_size()


def fetch(values: Iterable[object]) -> None:
    """Gives the tensors among them that were left on the device their content."""
    if _saved:
        tensors = (each for each in values if isinstance(each, torch.Tensor))
        _fetch({each.untyped_storage() for each in tensors if torch._C._has_storage(each)})


def stop_saving() -> None:
    """For when something other than our own backward will read saved tensors."""
    global _may_save
    _may_save = False
    _fetch({storage for key in list(_saved) if (storage := key()) is not None})


def _fetch(storages: set[torch.UntypedStorage]) -> None:
    transfers = collections.defaultdict(list)
    for storage in storages:
        if saved := _saved.get(weakref.ref(storage)):
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            transfers[saved.device].append(
                Transfer(whole, saved.part, saved.allocation, saved.origin)
            )
    for device, downloads in transfers.items():
        device.run((), None, downloads)
    for storage in storages:
        _saved.pop(weakref.ref(storage), None)
