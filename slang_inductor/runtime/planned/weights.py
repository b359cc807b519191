"""Resident weights: parameters whose copies stay on the device until they change."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Parameter
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from slang_inductor.runtime.planned import fingerprints
from slang_inductor.runtime.planned.device import PlannedDevice
from slang_inductor.runtime.planned.fingerprints import WORD
from slang_inductor.runtime.planned.memory import Allocation

# Tensors that share their memory but not their versions, as after `a.data = b.data`.
_REMEMBERED_TWINS = 8


class _Weight:
    """The device's copy of some of a storage's bytes."""

    def __init__(self, device: PlannedDevice, storage: torch.UntypedStorage, size: int) -> None:
        self._device, self._size = device, size
        self.storage = weakref.ref(storage)
        self.versions: dict[int, int] = {}
        """By `id`, the tensors that it is a copy of. It is empty while the copy is not valid."""
        self.fingerprint: fingerprints.HostFingerprint | fingerprints.FetchedFingerprint | None = (
            None
        )
        self.header = 0
        if device.side.asynchronous:
            padded = size + -size % 8
            self.allocation = device.lasting.allocate(padded + fingerprints.HEADER_BYTES)
            self.header = self.allocation.pointer + padded
        else:
            self.allocation = device.lasting.allocate(size)

    def upload(self, tensor: torch.Tensor, version: int) -> None:
        device, size = self._device, self._size
        twins = self.versions if len(self.versions) < _REMEMBERED_TWINS else {}
        self.versions = {}
        if self.header:
            copy = self.allocation.pointer
            fingerprints.write_header(device.side, tensor, size, copy, self.header)
        elif device.side.is_host:
            self.fingerprint = fingerprints.HostFingerprint(device.side, tensor, size)
        else:
            self.fingerprint = fingerprints.FetchedFingerprint(tensor, size)
        # One at a time, since staging memory for all would be a second copy of the model.
        device.transport.upload(tensor, range(size), self.allocation)
        self.versions = {**twins, id(tensor): version}


# By device, address and size. Graphs own them, so that all graphs of a model share one copy.
_all: weakref.WeakValueDictionary[tuple[PlannedDevice, int, int], _Weight] = (
    weakref.WeakValueDictionary()
)


class Weights:
    """All that one segment has been given, since layers that share a graph take turns with it."""

    def __init__(self, device: PlannedDevice) -> None:
        self._device = device
        self._held: dict[weakref.ref[torch.UntypedStorage], dict[tuple[int, int], _Weight]] = {}

    def release(self) -> None:
        self._held.clear()

    def bring_up_to_date(
        self, sizes: Mapping[str, int], tensors: Sequence[torch.Tensor]
    ) -> dict[str, tuple[Allocation, int]]:
        """Takes each input's bytes by name, under the lock. Returns where those that stay are."""
        places, headers, unwrapped = {}, [], _this_call.unwrapped
        for (name, size), tensor in zip(sizes.items(), tensors, strict=True):
            # Buffers such as BatchNorm's statistics, and inference tensors, get no new versions.
            identity = id(tensor)
            is_weight = identity in unwrapped or isinstance(tensor, Parameter)
            if not is_weight or size < WORD or tensor.is_inference():
                continue
            storage, key = tensor.untyped_storage(), (tensor.data_ptr(), size)
            known = self._held.get(weakref.ref(storage))
            weight = (known and known.get(key)) or self._adopt(tensor, storage, key)
            version = tensor._version + unwrapped.get(identity, 0)
            if weight.versions.get(identity) != version or (
                weight.fingerprint and not weight.fingerprint.matches(tensor)
            ):
                weight.upload(tensor, version)
            elif weight.header:
                headers.append(weight.header)
            places[name] = weight.allocation, 0
        fingerprints.refresh(self._device.torch_device, headers)
        return places

    def _adopt(
        self, tensor: torch.Tensor, storage: torch.UntypedStorage, key: tuple[int, int]
    ) -> _Weight:
        _watch_optimizers()
        known = self._held.setdefault(weakref.ref(storage, self._held.pop), {})
        # The tensor may have moved within its storage.
        for old in [old for old, each in known.items() if id(tensor) in each.versions]:
            del known[old]
        weight = _all.get((self._device, *key))
        if weight is None or weight.storage() is not storage:
            _all[self._device, *key] = weight = _Weight(self._device, storage, key[1])
        known[key] = weight
        return weight


def plain_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor itself, or those that a subclass such as torchao's wraps."""
    if is_traceable_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(part := getattr(tensor, name), torch.Tensor):
                yield from plain_parts(part)
    else:
        yield tensor


def mark_written(tensors: Iterable[torch.Tensor]) -> None:
    """For writes that leave versions as they were. All weights in their storages are stale."""
    if _all:
        parts = (part for tensor in tensors for part in plain_parts(tensor))
        storages = {part.untyped_storage() for part in parts if torch._C._has_storage(part)}
        for reference in _all.valuerefs():
            if (weight := reference()) and weight.storage() in storages:
                weight.versions = {}


@functools.cache
def _watch_optimizers() -> None:
    """Fused optimizers change parameters and leave their versions."""

    @torch.compiler.disable
    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        mark_written(each for group in optimizer.param_groups for each in group["params"])

    register_optimizer_step_post_hook(after_step)


class _ThisCall(threading.local):
    def __init__(self) -> None:
        self.unwrapped: dict[int, int] = {}
        """For the `id` of each plain tensor inside a parameter, that parameter's version."""


_this_call = _ThisCall()


def _unwrap_parameters(wholes: Iterable[torch.Tensor]) -> dict[int, int]:
    return {
        id(part): whole._version
        for whole in wholes
        if isinstance(whole, Parameter) and not whole.is_inference()
        for part in plain_parts(whole)
    }


def noting_subclasses(compiled: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
    """Kernels get only the plain tensors inside a subclass. This tells which are a parameter's."""
    positions = [at for at, each in enumerate(examples) if is_traceable_wrapper_subclass(each)]

    @functools.wraps(compiled)
    def call(*args: Any) -> Any:
        wholes = [args[at] for at in positions]
        # Without the subclass's `__torch_function__`, which would run for each attribute.
        unwrapped = torch._C._disabled_torch_function_impl(_unwrap_parameters, (), (wholes,), {})
        outer, _this_call.unwrapped = _this_call.unwrapped, unwrapped
        try:
            return compiled(*args)
        finally:
            _this_call.unwrapped = outer

    return call
