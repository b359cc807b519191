"""Users' Slang that is a kernel of its own, as a dry run meets it. It follows `functions/`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from slang_inductor.codegen.shader import Shader
from slang_inductor.description import Description
from slang_inductor.exporting import refusals
from slang_inductor.functions import eager, entries, in_place, launches, ops, points, views
from slang_inductor.functions.adapters import Adapter
from slang_inductor.functions.launches import ABSENT, IGNORED, WRITTEN


class Recorder(Protocol):
    def copy(self, target: Tensor, source: Tensor) -> Tensor: ...

    def dense_copy(self, source: Tensor) -> Tensor: ...

    def launch_users(
        self,
        shader: Callable[[Description], Shader],
        tensors: Sequence[Tensor],
        written: Sequence[Tensor],
        numbers: Sequence[Any],
        groups: Any,
        work: Any,
    ) -> None: ...


def call(run: Recorder, op: Any, args: Sequence[Any]) -> Any:
    if op is launches.op:
        return _launch(run, *args)
    if op is in_place.op:
        return _in_place(run, *args)
    if op not in ops.adapters or ops.adapters[op].mode != "value":
        raise refusals.error_for([refusals.Refusal(f"{op}: a derivative is checked when it runs")])
    return _pure(run, ops.adapters[op], args)


def _in_place(
    run: Recorder,
    function: str,
    read: Sequence[Tensor],
    written: Sequence[Tensor],
    roles: Sequence[int],
    batch: Sequence[Any],
) -> None:
    adapter, given = in_place.adapters[function], launches.by_role(read, written, roles)
    results, whole = len(adapter.inputs), len(adapter.inputs) + len(adapter.outputs)
    writes = tuple(role == WRITTEN for role in roles[whole:])
    _at_points(run, adapter, batch, given[:results], given[results:whole], given[whole:], writes)


def _pure(run: Recorder, adapter: Adapter, args: Sequence[Tensor]) -> list[Tensor]:
    recipe = eager.Recipe(adapter, "auto", False, (), points.Layouts(args))
    results = [
        torch.empty(each.shape, dtype=each.dtype)
        if each.copied is None
        else run.dense_copy(args[each.copied])
        for each in recipe.results
    ]
    given = [run.dense_copy(x) if at in recipe.copied else x for at, x in enumerate(args)] + results
    ins, outs, viewed = ([given[at] for at in x] for x in (recipe.ins, recipe.outs, recipe.views))
    _at_points(run, adapter, eager.batch_shape(adapter, args), ins, outs, viewed, recipe.writes)
    return results


def _placed(tensor: Any) -> Any:
    """Every memory of a plan is aligned, so a tensor's offset stands for its address."""
    if tensor is not None:
        tensor.data_ptr = lambda: tensor.storage_offset() * tensor.itemsize
    return tensor


def _at_points(
    run: Recorder,
    adapter: Adapter,
    batch: Sequence[Any],
    ins: Sequence[Tensor],
    outs: Sequence[Tensor],
    given: Sequence[Any],
    writes: tuple[bool, ...],
) -> None:
    def is_usable(slot: Any, view: Any) -> bool:
        needed = 1 if view is None else views.alignment(slot, view)
        return needed == 1 or bool(needed and view.data_ptr() % needed == 0)

    pairs = zip(adapter.views, map(_placed, given), strict=True)
    whole = [
        view if is_usable(slot, view) else _placed(run.dense_copy(view)) for slot, view in pairs
    ]
    if not math.prod(batch):
        return
    grid = points.lay_out(adapter, tuple(batch), False, (), writes, [*ins, *whole], serial=False)
    spare = [views.new_spare(torch.device("cpu"), False)] if whole else []
    tensors = [*ins, *outs, *(spare[0] if each is None else each for each in whole), *spare]
    written = [*outs, *spare, *(view for view, is_so in zip(whole, writes, strict=True) if is_so)]
    run.launch_users(grid.shader, tensors, written, grid.numbers, grid.groups, grid.work)
    for original, view, is_written in zip(given, whole, writes, strict=True):
        if is_written and view is not original:
            run.copy(original, view)


def _launch(
    run: Recorder,
    kernel: str,
    read: Sequence[Tensor],
    written: Sequence[Tensor],
    roles: Sequence[int],
    integers: Sequence[Any],
    floats: Sequence[float],
    block: Sequence[Any],
    grid: Sequence[Any],
) -> None:
    adapter, block = launches.kernels[kernel], tuple(map(int, block))
    launches.check_sizes(adapter.signature.name, block, tuple(grid))
    spare, threads, groups = (
        views.new_spare(torch.device("cpu"), False),
        math.prod(block),
        math.prod(grid),
    )
    tensors, words = launches.by_role(read, written, roles), list[Any]()
    for at, (tensor, role) in enumerate(zip(map(_placed, tensors), roles, strict=True)):
        is_written, reports = role == WRITTEN, role != IGNORED
        words += (
            views.ABSENT
            if role == ABSENT
            else views.words(adapter, at, tensor, is_written, reports)
        )

    def shader(device: Description) -> Shader:
        return entries.for_launch(adapter, threads, device.is_whole_subgroups(threads))

    numbers = [*words, *block, *grid, *launches.in_order(adapter, integers, floats)]
    given = [*(spare if each is None else each for each in tensors), spare]
    run.launch_users(shader, given, [*written, spare], numbers, groups, 16 * threads * groups)
