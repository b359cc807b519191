"""Launches a function, or its derivative, at each point of a batch."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from slang_inductor.codegen.counts import ceil_div
from slang_inductor.codegen.shader import Shader
from slang_inductor.description import Description
from slang_inductor.functions import pointwise, views
from slang_inductor.functions.adapters import Adapter
from slang_inductor.functions.pointwise import EACH, SUMMED, UNWANTED, Manner
from slang_inductor.runtime import standalone
from slang_inductor.runtime.buffers import Buffer

Tensors = Sequence[torch.Tensor]

GROUPS = r"groupshared|WithGroupSync|cuda(Thread|Block)"
"""What code mentions that depends on its group."""
_SLANGPYS_GROUP = 32
_POINTS_IN_A_LOOP = 2048
# `sums.slang` has the same number.
_GROUP_SUMS = 4096
# Each group adds its sums to the tensors once, so it takes more points where there are plenty.
_GROUPS_THAT_SUM, _MOST_ROUNDS = 4096, 64


class Layouts(tuple):
    """Compares as the tensors' layouts do. Within `with`, it carries them to a miss in a cache."""

    tensors: Sequence[Any]

    def __new__(cls, tensors: Sequence[torch.Tensor | None]) -> Self:
        own = [None if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in tensors]
        layouts = super().__new__(cls, own)
        layouts.tensors = tensors
        return layouts

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.tensors = ()


@dataclass(frozen=True)
class _Plan:
    launch: standalone.BoundShader | None
    numbers: tuple[int, ...]


class PointGrid(NamedTuple):
    shader: Callable[[Description], Shader]
    groups: int
    numbers: tuple[int, ...]
    work: int


def _strides(tensor: torch.Tensor, batch: Sequence[int], own_rank: int) -> tuple[int, ...]:
    return tensor.expand((*batch, *tensor.shape[tensor.dim() - own_rank :])).stride()


@functools.lru_cache(maxsize=1024)
def _plan(
    adapter: Adapter,
    batch: tuple[int, ...],
    target: str,
    debug: bool,
    needs: tuple[int, ...],
    writes: tuple[bool, ...],
    layouts: Layouts,
) -> _Plan:
    home = next(each for each in layouts.tensors if each is not None).device
    device = standalone.device_for(target, home)
    if not math.prod(batch):
        return _Plan(None, ())
    grid = lay_out(adapter, batch, debug, needs, writes, layouts.tensors, device.description.serial)
    shader = grid.shader(device.description)
    launch = standalone.bind(device, shader, (grid.groups, 1, 1), (shader.threads, 1, 1), grid.work)
    return _Plan(launch, grid.numbers)


def lay_out(
    adapter: Adapter,
    batch: tuple[int, ...],
    debug: bool,
    needs: tuple[int, ...],
    writes: tuple[bool, ...],
    tensors: Sequence[Any],
    serial: bool,
) -> PointGrid:
    """The tensors are the operands, the views and, if there are `needs`, the results."""
    count, points = len(adapter.inputs), math.prod(batch)
    ins, whole, outs = (
        tensors[:count],
        tensors[count:][: len(writes)],
        tensors[count + len(writes) :],
    )
    nowhere = (0,) * len(batch)
    strides = [
        _strides(x, batch, len(s.numbers.shape)) for s, x in zip(adapter.inputs, ins, strict=True)
    ]
    words: list[int] = []
    for at, (slot, view) in enumerate(zip(adapter.views, whole, strict=True)):
        words += views.ABSENT if view is None else views.words(adapter, at, view, writes[at])
        if slot.own_rank is not None:
            own = nowhere if view is None else _strides(view, batch, slot.own_rank)[: len(batch)]
            strides.append(tuple(each and each * view.itemsize for each in own))
    for slot, result, need in zip(adapter.outputs, outs, needs, strict=False):
        own = nowhere if need == UNWANTED else _strides(result, batch, len(slot.numbers.shape))
        strides.append((*own[: len(batch)], need))

    sums = _group_sums(adapter, outs, needs, whole)
    manner = _manner(adapter, debug, bool(needs), sums)
    share = _POINTS_IN_A_LOOP if serial and not manner.places_threads else manner.threads
    if manner.sums_in_groups and not serial:
        share *= min(ceil_div(points, share * _GROUPS_THAT_SUM), _MOST_ROUNDS)

    sizes, axes = _merged(batch, strides)
    numbers = [*words, points, share, *sizes[1:]]
    for own in strides:
        numbers += [*([own[axis] for axis in axes] or [0]), *own[len(batch) :]]
    numbers += [each for pair in sums for each in pair] if manner.sums_in_groups else []
    numbers.append(sum(size for first, size in sums if first >= 0))
    rank, is_wide = max(len(axes), 1), bool(points >= 2**32)

    def shader(device: Description) -> Shader:
        is_usual = serial or manner.threads == pointwise.THREADS
        own = manner._replace(whole_subgroups=is_usual or device.is_whole_subgroups(manner.threads))
        return pointwise.for_points(adapter, rank, serial, is_wide, own)

    work = points * (_POINTS_IN_A_LOOP if manner.sums_in_groups else 1)
    return PointGrid(shader, ceil_div(points, share), tuple(numbers), work)


def _manner(adapter: Adapter, debug: bool, has_needs: bool, sums: list[tuple[int, int]]) -> Manner:
    if not adapter.mentions(GROUPS):
        # A wide function takes long to compile, so its check and its real run share one shader.
        in_groups = any(first >= 0 for first, _ in sums) or (has_needs and adapter.is_wide)
        return Manner(pointwise.THREADS, True, False, has_needs, in_groups, debug)
    is_slangpys = adapter.sources.imports_slangpy or any(
        each.role == "thread" for each in adapter.signature.parameters
    )
    return Manner(
        _SLANGPYS_GROUP if is_slangpys else pointwise.THREADS, True, True, has_needs, False, debug
    )


def _group_sums(
    adapter: Adapter,
    outs: Sequence[torch.Tensor],
    needs: Sequence[int],
    whole: Sequence[torch.Tensor | None],
) -> list[tuple[int, int]]:
    """For each result and each view's gradient: its first slot in a group's sums, and its size.

    Only what the kernel does nothing to but add can have slots. The others start at -1.
    """
    tensors = [x if need == SUMMED else None for x, need in zip(outs, needs, strict=True)]
    for slot, view in zip(adapter.views, whole, strict=True):
        is_added_to = adapter.mode == "backward" and slot not in adapter.operands
        tensors += [view if is_added_to and adapter.is_slangs_own else None] * slot.derivative
    sums, used = [], 0
    for each in tensors:
        is_dense = each is not None and each.dtype is torch.float32 and each.is_contiguous()
        size = each.numel() if each is not None and is_dense else 0
        fits = 0 < size <= _GROUP_SUMS - used
        sums.append((used, size) if fits else (-1, 0))
        used += size * fits
    return sums


def _merged(batch: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
    """Joins the dimensions that all tensors run through alike. Each run has its last's stride."""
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


class PointLauncher:
    """Serves tensors of one layout. `writes` has an item for each view, and `needs` for each result
    that is none. Those are contiguous.
    """

    def __init__(
        self,
        adapter: Adapter,
        batch: tuple[int, ...],
        writes: tuple[bool, ...],
        target: str,
        debug: bool,
        needs: tuple[int, ...] = (),
    ) -> None:
        # With views, or many components, one shader serves all needs.
        is_general = adapter.mode == "backward" and (any(needs) or adapter.views or adapter.is_wide)
        self._needs = (needs or (EACH,) * len(adapter.outputs)) if is_general else ()
        self._summed = [need == SUMMED for need in self._needs] or [False] * len(adapter.outputs)
        self._adapter, self._writes, self._debug = adapter, writes, debug
        self._planned = functools.partial(_plan, adapter, batch, target, debug, self._needs, writes)
        self._alignments: list[int] | None = None
        self._plans: dict[tuple[int, ...], _Plan] = {}

    def __call__(self, ins: Tensors, outs: Tensors, given: Sequence[torch.Tensor | None]) -> None:
        if self._alignments is None:
            pairs = zip(self._adapter.views, given, strict=True)
            self._alignments = [1 if x is None else views.alignment(slot, x) for slot, x in pairs]
        whole: list[Any] = [*given]
        copied = tuple(
            at
            for at, needed in enumerate(self._alignments)
            if not needed or (needed > 1 and whole[at].data_ptr() % needed)
        )
        originals = [whole[at] for at in copied]
        for at in copied:
            whole[at] = whole[at].clone(memory_format=torch.contiguous_format)
        if (plan := self._plans.get(copied)) is None:
            with Layouts([*ins, *whole, *(outs if self._needs else ())]) as layouts:
                plan = self._plans[copied] = self._planned(layouts)
        if plan.launch is None:
            return
        buffers = [Buffer(each, True, False) for each in ins]
        buffers += [Buffer(x, needed, True) for x, needed in zip(outs, self._summed, strict=True)]
        if not whole:
            plan.launch(buffers, plan.numbers)
            return

        spare = views.new_spare((ins[0] if ins else whole[0]).device, self._debug)
        for view, writes in zip(whole, self._writes, strict=True):
            buffers.append(
                Buffer(spare, False, False) if view is None else Buffer(view, True, writes)
            )
        plan.launch([*buffers, Buffer(spare, self._debug, self._debug)], plan.numbers)
        for at, original in zip(copied, originals, strict=True):
            if self._writes[at]:
                original.copy_(whole[at])
        if self._debug:
            views.raise_fault(self._adapter, spare, given)
