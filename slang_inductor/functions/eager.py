"""A function, or its derivative, as a kernel of its own."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from slang_inductor.errors import ArgumentError
from slang_inductor.functions import points, views
from slang_inductor.functions.adapters import Adapter, Slot
from slang_inductor.functions.points import Layouts
from slang_inductor.functions.pointwise import EACH, SUMMED, UNWANTED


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
    check_shape(adapter, slot, tensor)


def check_shape(adapter: Adapter, slot: Slot, tensor: torch.Tensor) -> None:
    kind = slot.numbers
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
        if slot.own_rank is not None:
            shapes[slot.label] = tuple(tensor.shape[: tensor.dim() - slot.own_rank])
    broadcast(adapter.signature.name, shapes)
    return tuple(torch.broadcast_shapes((), *shapes.values()))  # It checks sizes that data decide.


def broadcast(name: str, shapes: Mapping[str, Sequence[int]]) -> tuple[int, ...]:
    """Not torch's, which Dynamo would put into the graph."""
    batch: list[int] = []
    for shape in shapes.values():
        batch = [1] * (len(shape) - len(batch)) + batch
        for axis in range(-len(shape), 0):
            size, known = shape[axis], batch[axis]
            if guard_or_false(known == 1):
                batch[axis] = size
            elif guard_or_false(size != 1) and guard_or_false(size != known):
                listed = ", ".join([f"{each} of {label}" for label, each in shapes.items()])
                raise ArgumentError(
                    f"{name}: the leading dimensions do not broadcast. They are {listed}."
                )
    return tuple(batch)


def derivative_dtype(slot: Slot) -> torch.dtype:
    return views.dtypes(slot)[0] if slot.is_view else slot.numbers.dtype


def _operand_of(adapter: Adapter, result: Slot, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return tensors[adapter.operands.index(Slot(result.leaf))]


def new_results(
    adapter: Adapter,
    tensors: Sequence[torch.Tensor],
    batch: tuple[int, ...] | None = None,
    needs: Sequence[int] = (),
) -> list[torch.Tensor]:
    """Checks the operands too, unless their `batch` shape is given."""
    batch, device = batch_shape(adapter, tensors) if batch is None else batch, tensors[0].device
    results = []
    for slot, need in zip(adapter.results, needs or itertools.repeat(EACH), strict=False):
        if need == UNWANTED:
            results.append(torch.empty(0, dtype=derivative_dtype(slot), device=device))
        elif slot.is_view and slot in adapter.operands:
            given = tensors[adapter.operands.index(slot)]
            results.append(given.clone(memory_format=torch.contiguous_format))
        elif slot.is_view or need == SUMMED:
            shape = _operand_of(adapter, slot, tensors).shape
            results.append(torch.zeros(shape, dtype=derivative_dtype(slot), device=device))
        else:
            shape = torch.Size((*batch, *slot.numbers.shape))
            results.append(torch.empty(shape, dtype=slot.numbers.dtype, device=device))
    return results


def as_needed(
    adapter: Adapter,
    tensors: Sequence[torch.Tensor],
    results: list[torch.Tensor],
    needs: Sequence[int],
) -> list[torch.Tensor]:
    """What `run` gives with `needs`, from what it gives without."""
    for at, need in enumerate(needs):
        shape = _operand_of(adapter, adapter.results[at], tensors).shape
        if need != EACH:
            results[at] = results[at].sum_to_size(shape) if need == SUMMED else results[at].new(0)
    return results


@functools.lru_cache(maxsize=1024)
def _checked_batch(adapter: Adapter, layouts: Layouts) -> tuple[int, ...]:
    return batch_shape(adapter, layouts.tensors)


def run(
    adapter: Adapter,
    *tensors: torch.Tensor,
    target: str = "auto",
    debug: bool = False,
    needs: Sequence[int] = (),
) -> list[torch.Tensor]:
    """Changes none of its operands. `needs` says what is wanted of each result."""
    with Layouts(tensors) as layouts:
        batch = _checked_batch(adapter, layouts)
    results = new_results(adapter, tensors, batch, needs)
    if not adapter.views:
        points.launch(adapter, batch, tensors, results, (), (), target, debug, tuple(needs))
        return results

    ins = [x for slot, x in zip(adapter.operands, tensors, strict=True) if not slot.is_view]
    whole: dict[Slot, torch.Tensor | None] = dict(zip(adapter.operands, tensors, strict=True))
    # A derivative repeats the function's stores. They go to a copy if it may read them back.
    written = {x for x in adapter.views if x.label in adapter.signature.usage.rewritten}
    for slot in written.difference(adapter.results):
        whole[slot] = _operand_of(adapter, slot, tensors).clone()
    outs, own_needs = [], []
    for slot, result, need in zip(
        adapter.results, results, needs or itertools.repeat(EACH), strict=False
    ):
        if slot.is_view:
            whole[slot] = None if need == UNWANTED else result
            written.add(slot)
        else:
            outs.append(result)
            own_needs.append(need)
    given, writes = [whole[x] for x in adapter.views], [x in written for x in adapter.views]
    points.launch(adapter, batch, ins, outs, given, writes, target, debug, tuple(own_needs))
    return results
