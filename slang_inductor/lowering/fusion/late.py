"""Fusions that Inductor leaves: nodes that touch the same large tensor with different loops.

The chief case is a norm's backward, which sums its gradient along rows and down columns. A pair is
traced as one kernel, and the kernel says whether that is right and whether it pays.
"""

import collections
import contextlib
from collections.abc import Iterator

from torch._inductor.scheduler import (
    BaseSchedulerNode,
    Scheduler,
    SchedulerNode,
)
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V

from slang_inductor.ir import ColumnSum, Kernel, Scope
from slang_inductor.lowering import context
from slang_inductor.lowering.fusion.order import Order, is_plain
from slang_inductor.lowering.fusion.rules import has_too_many_buffers
from slang_inductor.lowering.tracing import kernels
from slang_inductor.lowering.tracing.handler import NotFusable
from slang_inductor.lowering.tracing.kernels import BoundKernel

_NEAREST_PARTNERS = 4
_MOST_MEMBERS = 64
# Columns times sums. A group holds each of those running sums in a register.
_MOST_COLUMN_SUMS = 2 * 8192
_MOST_SUMS_OF_A_COLUMN = 4


def fuse(scheduler: Scheduler, nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    users = collections.defaultdict(list)
    unrolled = context.current().unrolled
    for node in (each for each in nodes if is_plain(each) and each not in unrolled):
        points = sympy_product(node.group[1])
        for name in {dep.name for dep in node.read_writes.reads_and_writes()}:
            if _elements(name) == points:
                users[name].append(node.get_nodes()[0].get_name())

    order = Order(nodes)
    for names in users.values():
        for at, name in enumerate(names):
            for earlier in reversed(names[max(at - _NEAREST_PARTNERS, 0) : at]):
                pair = {scheduler.name_to_fused_node[each] for each in (earlier, name)}
                if len(pair) == 2:
                    _try(order, *sorted(pair, key=order.position.__getitem__))
    return order.nodes


def _elements(name: str) -> object:
    buffer = V.graph.try_get_buffer(name)
    return (
        V.graph.sizevars.simplify(buffer.get_numel())
        if buffer and buffer.has_tensor_output()
        else None
    )


def _arrangements(
    first: BaseSchedulerNode, second: BaseSchedulerNode
) -> Iterator[tuple[BaseSchedulerNode, bool]]:
    """One of the two keeps its axes. Yields the other, and whether its rows become columns."""
    for frame, guest in ((first, second), (second, first)):
        if not frame.is_reduction():
            continue
        shape, guest_shape = (_shape(each) for each in (frame, guest))
        if not guest.is_reduction():
            yield from ((guest, False), (guest, True))
        elif guest_shape == shape[::-1]:
            yield guest, True


def _shape(node: BaseSchedulerNode) -> tuple:
    upright = (each for each in node.get_nodes() if each not in context.current().transposed)
    return tuple(max(upright, key=lambda each: each.is_reduction()).group[1])


def _try(order: Order, first: BaseSchedulerNode, second: BaseSchedulerNode) -> None:
    compilation = context.current()

    def trace(members: list[SchedulerNode]) -> BoundKernel:
        for guest, flips in _arrangements(first, second):
            guests = set(guest.get_nodes())
            transposed = compilation.transposed ^ (guests if flips else set())
            with contextlib.suppress(NotFusable):
                launch = kernels.trace(members, transposed, apart=guests)
                parts = [part.kernel for part in map(kernels.lower, (first, second)) if part]
                if launch and _is_sound(launch.kernel) and _pays(launch.kernel, parts):
                    compilation.transposed = transposed
                    return launch
        raise NotFusable

    if any(_arrangements(first, second)) and not has_too_many_buffers(first, second):
        order.try_merge(first, second, _MOST_MEMBERS, trace)


def _is_sound(kernel: Kernel) -> bool:
    """A column's sum is known only after all rows, so no row can use it."""
    by_column = [e for e in kernel.effects if e.scope is Scope.COLUMN]
    others = [at for e in kernel.effects if e.scope is not Scope.COLUMN for at in e.inputs()]
    others += [total.operand for total in kernel.column_sums.values()]
    if any(isinstance(kernel.values[at], ColumnSum) for at in kernel.closure(others)):
        return False
    if not by_column:
        return True
    size, sums = kernel.row_size.constant, len(kernel.column_sums)
    fits = size is not None and size % 4 == 0 and 0 < sums * size <= _MOST_COLUMN_SUMS
    return (
        fits and sums <= _MOST_SUMS_OF_A_COLUMN and not any(e in kernel.checks for e in by_column)
    )


def _streams(kernel: Kernel) -> list:
    """The accesses that touch a different element at each point."""
    axes = {axis.name for axis in kernel.axes}
    return [a for a in kernel.accesses if all(a.index.coefficient(name).terms for name in axes)]


def _pays(fused: Kernel, parts: list[Kernel]) -> bool:
    """It must save a pass over memory, and move through all of it in one order."""
    streams = _streams(fused)
    if len(streams) >= sum(len(_streams(part)) for part in parts):
        return False
    along = {
        a for a in fused.axes if all(s.index.coefficient(a.name).constant == 1 for s in streams)
    }
    if along.intersection(fused.reduced):
        return True
    # Columns are not kept on the chip, so a second pass would read them again.
    by_element = (at for e in fused.effects if e.scope is Scope.ELEMENT for at in e.inputs())
    return bool(along) and not fused.column_sums and not any(fused.stages[at] for at in by_element)
