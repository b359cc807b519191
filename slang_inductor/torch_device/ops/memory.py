"""Ops that make a tensor, or change how one looks at its storage."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from slang_inductor.errors import TargetError
from slang_inductor.runtime.buffers import reach
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.runtime.streamed.tensors import CPU_KEY, set_storage
from slang_inductor.torch_device import layouts
from slang_inductor.torch_device.dispatch import OpKernel

aten = torch.ops.aten


def check_index(device: torch.device | None) -> None:
    if device is not None and device.index:
        raise TargetError(f"There is no device {device}. A process has one, {layouts.DEVICE}.")


def _empty_strided(
    size: Sequence[int],
    stride: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
) -> Tensor:
    check_index(device)
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if size and min(*size, *stride) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension or stride: {size}")
    if len(size) != len(stride):
        raise RuntimeError(f"The sizes {size} and the strides {stride} differ in length.")
    return layouts.empty(size, stride, dtype or torch.get_default_dtype())


def _empty(size: Sequence[int], *, memory_format: Any = None, **options: Any) -> Tensor:
    return _empty_strided(size, layouts.strides_in(size, memory_format), **options)


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return _set_storage(layouts.empty((0,), (1,), torch.uint8), storage)


def _set(
    tensor: Tensor,
    storage: torch.UntypedStorage,
    offset: int,
    size: Sequence[int],
    stride: Sequence[int] = (),
) -> Tensor:
    """A storage that is too small is replaced, since torch has no way to grow one of ours."""
    storage = getattr(storage, "_untyped_storage", storage)
    stride = stride or layouts.dense_strides(size)
    if storage.device != layouts.DEVICE:
        raise TargetError(f"A tensor on {layouts.DEVICE} cannot use a storage on {storage.device}.")
    elements = reach(size, stride)
    if elements and (needed := (offset + elements) * tensor.itemsize) > storage.nbytes():
        smaller, storage = storage, streamed.current().memory.storage(needed)
        bytes_of(storage)[: smaller.nbytes()].copy_(bytes_of(smaller))
    set_storage(CPU_KEY, tensor, storage, offset, size, stride)
    return tensor


def _set_storage(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    return _set(tensor, storage, 0, [storage.nbytes() // tensor.itemsize])


def _set_like(tensor: Tensor, source: Tensor) -> Tensor:
    layout = source.storage_offset(), source.shape, source.stride()
    return _set(tensor, source.untyped_storage(), *layout)  # type: ignore[arg-type]


def _resize(tensor: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Tensor:
    if min(size, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension: {size}")
    if tensor.shape == tuple(size) and memory_format is None:
        return tensor
    strides = layouts.strides_in(size, memory_format)
    return _set(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), size, strides)


def _as_on_the_cpu(op: OpOverload) -> OpKernel:
    redispatch = op._handle.redispatch_boxed
    return lambda *args, **kwargs: redispatch(CPU_KEY, *args, **kwargs)


_OF_METADATA = (
    *(aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.view_as_real.default, aten.view_as_complex.default, aten.is_set_to.default),
)
KERNELS: dict[OpOverload, OpKernel] = {
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty_strided,
    aten._efficientzerotensor.default: torch.zeros,
    aten.set_.source_Storage_storage_offset: _set,
    aten.set_.source_Storage: _set_storage,
    aten.set_.source_Tensor: _set_like,
    aten.set_.default: lambda tensor: _set_storage(tensor, streamed.current().memory.storage(0)),
    aten.resize_.default: _resize,
    # There is one stream, so no memory is ever in use on another.
    aten.record_stream.default: lambda tensor, stream: None,
    **{op: _as_on_the_cpu(op) for op in _OF_METADATA},
}
