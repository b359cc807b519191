"""A function, or its derivative, as a kernel of its own."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from slang_inductor.codegen.counts import ceil_div
from slang_inductor.errors import ArgumentError, UnsupportedError
from slang_inductor.functions import entries, views
from slang_inductor.functions.access import access_of
from slang_inductor.functions.adapters import Adapter, Slot
from slang_inductor.runtime import standalone
from slang_inductor.runtime.buffers import Buffer
from slang_inductor.runtime.device import Device


def are_plain(values: Sequence[Any]) -> bool:
    """Whether they are dense tensors on one device."""
    return all(
        isinstance(each, torch.Tensor)
        and each.layout is torch.strided
        and not each.is_nested
        and each.device == values[0].device
        for each in values
    )


def check_layout(adapter: Adapter, slot: Slot, tensor: torch.Tensor) -> None:
    """Dynamo keeps sparse tensors out of graphs, and forbids this question in a backward."""
    if not torch.compiler.is_compiling() and not are_plain([tensor]):
        raise ArgumentError(
            f"{adapter.signature.name}: {slot.label} must be a dense tensor, and is "
            f"{'nested' if tensor.is_nested else tensor.layout}."
        )


def check(adapter: Adapter, slot: Slot, tensor: torch.Tensor) -> None:
    if slot.is_view:
        views.check(adapter, slot, tensor)
        return
    kind = slot.numbers
    if tensor.dtype != kind.dtype:
        raise ArgumentError(
            f"{adapter.signature.name}: {slot.label} is a {kind.name}, so it must be {kind.dtype}, "
            f"and is {tensor.dtype}."
        )
    if kind.shape and tuple(tensor.shape[-len(kind.shape) :]) != kind.shape:
        raise ArgumentError(
            f"{adapter.signature.name}: {slot.label} is a {kind.name}, so its shape must end in "
            f"{kind.shape}, and is {tuple(tensor.shape)}."
        )


def check_devices(adapter: Adapter, slots: Sequence[Slot], tensors: Sequence[Any]) -> None:
    for slot, tensor in zip(slots, tensors, strict=True):
        if tensor.device != tensors[0].device:
            raise ArgumentError(
                f"{adapter.signature.name}: {slot.label} is on {tensor.device}, and must be on "
                f"{tensors[0].device} like {slots[0].label}."
            )


def batch_shape(adapter: Adapter, tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    check_devices(adapter, adapter.operands, tensors)
    shapes = {}
    for slot, tensor in zip(adapter.operands, tensors, strict=True):
        check(adapter, slot, tensor)
        if not slot.is_view:
            shapes[slot.label] = tuple(tensor.shape[: tensor.dim() - len(slot.numbers.shape)])
    try:
        return tuple(torch.broadcast_shapes((), *shapes.values()))
    except (RuntimeError, ValueError):
        listed = ", ".join(f"{shape} of {label}" for label, shape in shapes.items())
        raise ArgumentError(
            f"{adapter.signature.name}: the leading dimensions do not broadcast. They are {listed}."
        ) from None


def derivative_dtype(slot: Slot) -> torch.dtype:
    return views.dtypes(slot)[0] if slot.is_view else slot.numbers.dtype


def new_results(
    adapter: Adapter, tensors: Sequence[torch.Tensor], batch: tuple[int, ...] | None = None
) -> list[torch.Tensor]:
    """Checks the operands too, unless their `batch` shape is given."""
    batch, device = batch_shape(adapter, tensors) if batch is None else batch, tensors[0].device
    results = []
    for slot in adapter.results:
        if slot.is_view:
            shape = tensors[adapter.operands.index(Slot(slot.leaf))].shape
            results.append(torch.zeros(shape, dtype=views.dtypes(slot)[0], device=device))
        else:
            shape = torch.Size((*batch, *slot.numbers.shape))
            results.append(torch.empty(shape, dtype=slot.numbers.dtype, device=device))
    return results


@dataclass(frozen=True)
class _Plan:
    batch: tuple[int, ...]
    device: Device
    launch: standalone.BoundShader | None
    numbers: tuple[int, ...]


class _Layouts(tuple):
    """Compares as the tensors' layouts do, and carries the tensors to a miss in the cache."""

    tensors: Sequence[torch.Tensor]


@functools.lru_cache(maxsize=1024)
def _plan(adapter: Adapter, target: str, layouts: _Layouts) -> _Plan:
    tensors = layouts.tensors
    batch = batch_shape(adapter, tensors)
    device, points = standalone.device_for(target, tensors[0].device), math.prod(batch)
    if adapter.views and adapter.mode == "value" and access_of(adapter).known:
        for at in access_of(adapter).writes:
            raise UnsupportedError(
                f"{adapter.signature.name} writes to {adapter.views[at].label}, and a function may "
                "only return results. Make it an [AutoPyBindCUDA] kernel, and launch that."
            )
    if not points:
        return _Plan(batch, device, None, ())
    strides = [
        tensor.expand((*batch, *slot.numbers.shape)).stride()
        for slot, tensor in zip(adapter.operands, tensors, strict=True)
        if not slot.is_view
    ]
    sizes, axes = _merged(batch, strides)
    numbers = [points, *sizes[1:]]
    for own in strides:
        numbers += [*([own[axis] for axis in axes] or [0]), *own[len(batch) :]]
    serial = device.description.serial
    shader = entries.for_points(adapter, max(len(axes), 1), serial, points >= 2**32)
    groups = ceil_div(points, entries.POINTS_IN_A_LOOP if serial else shader.threads)
    launch = standalone.bind(device, shader, (groups, 1, 1), (shader.threads, 1, 1), points)
    return _Plan(batch, device, launch, tuple(numbers))


def _merged(batch: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
    """Joins the dimensions that all operands run through alike. Each run has its last's stride."""
    sizes, axes = list[int](), list[int]()
    for axis, size in enumerate(batch):
        if size == 1:
            continue
        if axes and all(own[axes[-1]] == own[axis] * size for own in strides):
            size *= sizes.pop()
            axes.pop()
        sizes.append(size)
        axes.append(axis)
    return sizes, axes


def run(
    adapter: Adapter, *tensors: torch.Tensor, target: str = "auto", debug: bool = False
) -> list[torch.Tensor]:
    layouts = _Layouts([(each.shape, each.stride(), each.dtype, each.device) for each in tensors])
    layouts.tensors = tensors
    try:
        plan = _plan(adapter, target, layouts)
    finally:
        layouts.tensors = ()
    results = new_results(adapter, tensors, plan.batch)
    if plan.launch is None:
        return results
    if not adapter.views:
        buffers = [Buffer(each, True, False) for each in tensors]
        plan.launch([*buffers, *(Buffer(each, False, True) for each in results)], plan.numbers)
        return results

    given = [
        *zip(adapter.operands, tensors, strict=True),
        *zip(adapter.results, results, strict=True),
    ]
    plain, whole = list[Buffer](), list[Buffer]()
    for at, (slot, tensor) in enumerate(given):
        is_result = at >= len(tensors)
        (whole if slot.is_view else plain).append(
            Buffer(tensor, slot.is_view or not is_result, is_result)
        )
    words = [
        word
        for at, each in enumerate(whole)
        for word in views.words(adapter, at, each.tensor, each.writes)
    ]
    spare = views.new_spare(tensors[0].device, debug)
    plan.launch([*plain, *whole, Buffer(spare, debug, debug)], [*words, *plan.numbers])
    if debug:
        views.raise_fault(adapter, spare, [each.tensor for each in whole])
    return results
