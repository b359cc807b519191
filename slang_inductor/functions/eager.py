"""A function, or its derivative, as a kernel of its own."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from slang_inductor.errors import ArgumentError
from slang_inductor.functions import points, views
from slang_inductor.functions.adapters import Adapter, Slot
from slang_inductor.functions.points import Layouts
from slang_inductor.functions.pointwise import EACH, SUMMED, UNWANTED

Tensors = Sequence[torch.Tensor]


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


class _Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[..., torch.Tensor] = torch.empty
    copied: int | None = None
    """The operand that it starts as."""


def _results(
    adapter: Adapter, tensors: Tensors, batch: Sequence[int], needs: Sequence[int]
) -> Iterator[_Result]:
    for slot, need in zip(adapter.results, needs or itertools.repeat(EACH), strict=False):
        dtype = derivative_dtype(slot)
        if need == UNWANTED:
            yield _Result((0,), dtype)
        elif slot.is_view and slot in adapter.operands:
            yield _Result((), dtype, copied=adapter.operands.index(slot))
        elif slot.is_view or need == SUMMED:
            yield _Result(_operand_of(adapter, slot, tensors).shape, dtype, torch.zeros)
        else:
            yield _Result((*batch, *slot.numbers.shape), dtype)


def _made(results: Iterable[_Result], tensors: Tensors) -> list[torch.Tensor]:
    device = tensors[0].device
    return [
        make(shape, dtype=dtype, device=device)
        if copied is None
        else tensors[copied].clone(memory_format=torch.contiguous_format)
        for shape, dtype, make, copied in results
    ]


def new_results(
    adapter: Adapter, tensors: Tensors, needs: Sequence[int] = ()
) -> list[torch.Tensor]:
    """Checks the operands too."""
    return _made(_results(adapter, tensors, batch_shape(adapter, tensors), needs), tensors)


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


class Recipe:
    """All of a call that follows from its operands' layouts.

    Positions count the operands and then the results. An absent view is at -1.
    """

    def __init__(
        self, adapter: Adapter, target: str, debug: bool, needs: Sequence[int], layouts: Layouts
    ) -> None:
        tensors, count = layouts.tensors, len(adapter.operands)
        batch = batch_shape(adapter, tensors)
        self.results = [*_results(adapter, tensors, batch, needs)]
        needs = needs or [EACH] * len(adapter.results)
        ends = {slot: count + at for at, slot in enumerate(adapter.results)}
        self.ins = [at for at, slot in enumerate(adapter.operands) if not slot.is_view]
        self.outs = [ends[slot] for slot in adapter.outputs]
        self.views = [ends.get(x) or adapter.operands.index(x) for x in adapter.views]
        # A derivative repeats the function's stores. They go to a copy if it may read them back.
        rewritten = adapter.signature.usage.rewritten
        self.copied = [
            x for x in self.views if x < count and adapter.operands[x].label in rewritten
        ]
        self.writes = tuple(at >= count or at in self.copied for at in self.views)
        self.views = [-1 if x >= count and needs[x - count] == UNWANTED else x for x in self.views]
        own_needs = tuple(needs[at - count] for at in self.outs)
        self.launch = points.PointLauncher(adapter, batch, self.writes, target, debug, own_needs)


_recipe = functools.lru_cache(maxsize=1024)(Recipe)


def run(
    adapter: Adapter,
    *tensors: torch.Tensor,
    target: str = "auto",
    debug: bool = False,
    needs: Sequence[int] = (),
) -> list[torch.Tensor]:
    """Changes none of its operands. `needs` says what is wanted of each result."""
    with Layouts(tensors) as layouts:
        recipe = _recipe(adapter, target, debug, tuple(needs), layouts)
    results = _made(recipe.results, tensors)
    if not recipe.views:
        recipe.launch(tensors, results, ())
        return results
    given: list[Any] = [*tensors, *results, None]
    for at in recipe.copied:
        given[at] = given[at].clone()
    recipe.launch(*[[given[at] for at in each] for each in (recipe.ins, recipe.outs, recipe.views)])
    return results
