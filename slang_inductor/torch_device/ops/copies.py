"""Copies and casts: to the device, from it, and within it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from slang_inductor.dtypes import from_torch
from slang_inductor.ir import DType
from slang_inductor.runtime.buffers import distinct_elements, span
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.runtime.streamed.tensors import CPU_KEY
from slang_inductor.torch_device import fallback, layouts
from slang_inductor.torch_device.dispatch import Declined, OpKernel
from slang_inductor.torch_device.kernels import maps
from slang_inductor.torch_device.kernels.elements import Element

aten = torch.ops.aten

# A read takes the gaps between a tensor's elements along, if they are this small.
_SPARE_BYTES = 256
_WIDEST_ELEMENT = 8


def _same(x: Element) -> Element:
    return x


def _with_signs_of(model: Tensor, plain: Tensor) -> Tensor:
    plain = plain.conj() if model.is_conj() else plain
    return plain._neg_view() if model.is_neg() else plain


def _as_integers(tensor: Tensor) -> Tensor:
    """So that one kernel moves all dtypes of a size, and keeps every bit."""
    shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
    if tensor.itemsize > _WIDEST_ELEMENT:
        shape, strides, offset = (*shape, 2), (*(2 * each for each in strides), 1), 2 * offset  # type: ignore[assignment]
    alias = layouts.empty((0,), (1,), layouts.integer_of_size(min(tensor.itemsize, 8)))
    return alias.set_(tensor.untyped_storage(), offset, shape, strides)


def _move(target: Tensor, source: Tensor) -> None:
    """Within the device. Neither tensor's lazy signs count."""
    if target.dtype is source.dtype and not layouts.kernels_take(target.dtype):
        target, source = _as_integers(target), _as_integers(source.expand(target.shape))
    maps.apply(_same, (target,), source)


def _read(source: Tensor, into: Tensor | None = None) -> Tensor:
    """A CPU tensor with its values. That is `into`, where the two are laid out alike."""
    if span(source) > max(2 * source.nbytes, _SPARE_BYTES):
        _move(compact := torch.empty_like(source), source)
        source = _with_signs_of(
            source, layouts.reinterpret(compact, (*source.shape,), compact.stride())
        )
    layout = source.shape, source.stride()
    fits = into is not None and into.is_cpu and layouts.is_dense(into) and _alike(into, source)
    if into is None or not fits:
        plain = torch.empty_strided(*layout, dtype=source.dtype, device="cpu")
        into = _with_signs_of(source, plain)
    device = streamed.opened[0]
    device.stream.download(into.data_ptr(), *device.memory.locate(source.data_ptr()), span(source))
    return into


def _alike(first: Tensor, second: Tensor) -> bool:
    return all(
        aspect(first) == aspect(second)
        for aspect in (Tensor.size, Tensor.stride, Tensor.is_conj, Tensor.is_neg)
    ) and (first.dtype is second.dtype)


def _write(target: Tensor, source: Tensor) -> None:
    landing = target
    if not layouts.is_dense(target):
        landing = _with_signs_of(target, _empty_like(target, layouts.DEVICE))
    if not (source.is_cpu and _alike(source, landing)) or source._is_zerotensor():
        source = _with_signs_of(landing, _empty_like(landing, "cpu")).copy_(source)
    device = streamed.opened[0]
    place = device.memory.locate(landing.data_ptr())
    device.stream.upload(source.data_ptr(), *place, landing.nbytes)
    if landing is not target:
        _move(target, landing)


def _empty_like(tensor: Tensor, device: Any) -> Tensor:
    """Without its lazy signs."""
    strides = tensor.stride() if layouts.is_dense(tensor) else layouts.dense_strides(tensor.shape)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)


def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        return fill(target, source)
    if target.shape != source.shape:
        source.expand(target.shape)  # It raises unless they broadcast.
    if not target.is_contiguous():
        layouts.refuse_repeats(target)
    if not (target.numel() and source.numel()) or target.is_meta:
        return target
    if not layouts.is_ours(target):
        if (values := _read(source, target)) is not target:
            target.copy_(values)
    elif not layouts.is_ours(source):
        _write(target, source)
    elif (target.is_conj(), target.is_neg()) == (source.is_conj(), source.is_neg()) and (
        target.dtype is source.dtype or layouts.kernels_take(target.dtype, source.dtype)
    ):
        _move(target, layouts.apart_from(target, source))
    else:
        _write(target, _read(source))
        fallback.count("aten.copy_", "kernels convert neither these dtypes nor lazy signs")
    return target


def _to_copy(source: Tensor, *, non_blocking: bool = False, **options: Any) -> Tensor:
    """ATen would pin the result of a non-blocking copy to the CPU. A plain cast skips ATen."""
    options = {name: value for name, value in options.items() if value is not None}
    dtype = options.get("dtype", source.dtype)
    if (
        options.keys() == {"dtype"}
        and source.is_contiguous()
        and layouts.kernels_take(dtype, source.dtype)
    ):
        _move(result := layouts.empty(source.shape, source.stride(), dtype), source)
        return result
    return aten._to_copy.default._handle.redispatch_boxed(CPU_KEY, source, **options)


def fill(target: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        if value.dim():
            raise RuntimeError(
                f"fill_ only supports 0-dimension value tensor but got tensor with {value.dim()} "
                "dimensions."
            )
        if layouts.is_ours(value):
            return copy(distinct_elements(target), value) if target.numel() else target
        value = value.item()
    if not layouts.kernels_take(dtype := target.dtype):
        return fill(target, torch.full((), value, dtype=dtype, device="cpu").to(layouts.DEVICE))
    if value != 0 and value != 1:  # Torch rounds it, or refuses it, as for any such tensor.
        value = torch.full((1,), value, dtype=dtype, device="cpu").item()
    if dtype.is_floating_point:
        number = value.real, from_torch(dtype).computed
    else:
        number = DType.INT64.wrap(int(value.real)), DType.INT64
    maps.apply(_same, (distinct_elements(target),), number)
    return target


def _fill(target: Tensor, value: Any) -> Tensor:
    fill(target, value)
    return target


def _item(tensor: Tensor) -> Any:
    if not tensor.numel():
        raise RuntimeError("_local_scalar_dense: Empty tensor not supported")
    return _read(layouts.reinterpret(tensor, (), ())).item()


def _concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    for tensor in tensors:
        if not layouts.is_ours(tensor):
            raise layouts.mixed_devices("cat", tensor)
    parts = [each for each in tensors if each.shape != (0,)] or tensors
    shape, dtype = [*parts[0].shape], parts[0].dtype
    if not -len(shape) <= dim < len(shape):
        raise Declined("its dimension is out of range")
    dim %= len(shape)
    rest = shape[:dim], shape[dim + 1 :]
    if any(([*x.shape[:dim]], [*x.shape[dim + 1 :]]) != rest or x.dim() <= dim for x in parts):
        raise Declined("its tensors' shapes do not match")
    for tensor in tensors:
        dtype = dtype if tensor.dtype is dtype else torch.promote_types(dtype, tensor.dtype)
    shape[dim] = sum(each.shape[dim] for each in parts)
    strides = layouts.strides_in(shape, _common_format(tensors))
    result, done = layouts.empty(shape, strides, dtype), 0
    for part in parts:
        place = layouts.reinterpret(result, (*part.shape,), strides, done * strides[dim])
        (_move if part.dtype is dtype else copy)(place, part)
        done += part.shape[dim]
    return result


def _common_format(tensors: Sequence[Tensor]) -> torch.memory_format | None:
    if all(each.dim() in (4, 5) and each.stride(1) <= each.stride(-1) for each in tensors):
        formats = {torch._prims_common.suggest_memory_format(each) for each in tensors}
        return formats.pop() if len(formats) == 1 else None
    return None


def _assert(condition: Tensor, message: str = "Assertion is failed") -> None:
    if not condition:
        raise RuntimeError(message)


KERNELS: dict[OpOverload, OpKernel] = {
    aten.copy_.default: copy,
    aten._to_copy.default: _to_copy,
    aten.fill_.Scalar: _fill,
    aten.fill_.Tensor: _fill,
    aten.zero_.default: lambda target: _fill(target, 0),
    aten._local_scalar_dense.default: _item,
    aten.cat.default: _concatenate,
    aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
    aten._assert_async.default: _assert,
    aten._assert_async.msg: _assert,
}
