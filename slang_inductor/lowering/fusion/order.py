"""The scheduler's nodes in an order that respects their dependencies, while we merge them."""

from collections.abc import Callable, Sequence

from torch._inductor import ir
from torch._inductor.scheduler import (
    BaseSchedulerNode,
    FusedSchedulerNode,
    Scheduler,
    SchedulerNode,
)

from slang_inductor.lowering import context
from slang_inductor.lowering.fusion.rules import has_product
from slang_inductor.lowering.inductor.compat import set_stream, stream_of
from slang_inductor.lowering.tracing.handler import NotFusable
from slang_inductor.lowering.tracing.kernels import BoundKernel


def needs(node: BaseSchedulerNode) -> set[BaseSchedulerNode]:
    """The other nodes that must run before it."""
    scheduler = node.scheduler
    buffers = filter(None, (scheduler.name_to_buf.get(dep.name) for dep in node.read_writes.reads))
    makers = (
        scheduler.name_to_fused_node.get(buffer.defining_op_name(), node) for buffer in buffers
    )
    return set(makers) - {node}


def is_plain(node: BaseSchedulerNode) -> bool:
    """Whether it is only maps and reductions, into new buffers."""
    return not has_product(node) and all(
        isinstance(member, SchedulerNode)
        and not (member.is_template() or member.has_aliasing_or_mutation())
        and isinstance(member.node.data, ir.Pointwise | ir.Reduction)
        for member in node.get_nodes()
    )


def merge(scheduler: Scheduler, members: Sequence[BaseSchedulerNode]) -> BaseSchedulerNode:
    stream = stream_of(scheduler.name_to_fused_node[members[0].get_name()])
    fused = FusedSchedulerNode(scheduler, list(members))
    scheduler.name_to_fused_node.update({member.get_name(): fused for member in members})
    set_stream(fused, stream)
    return fused


class Order:
    def __init__(self, nodes: Sequence[BaseSchedulerNode]) -> None:
        self._slots: list[BaseSchedulerNode | None] = list(nodes)
        self.position = {node: at for at, node in enumerate(nodes)}

    @property
    def nodes(self) -> list[BaseSchedulerNode]:
        return [*filter(None, self._slots)]

    def try_merge(
        self,
        first: BaseSchedulerNode,
        second: BaseSchedulerNode,
        most_members: int,
        trace: Callable[[list[SchedulerNode]], BoundKernel | None],
    ) -> BaseSchedulerNode | None:
        """Makes one node of two, unless something must run between them or `trace` refuses."""
        members = sorted([*first.get_nodes(), *second.get_nodes()], key=lambda node: node.min_order)
        places = {(node.get_device(), stream_of(node)) for node in (first, second)}
        if len(members) > most_members or len(places) > 1:
            return None
        dependents = self._dependents(first, second)
        if not needs(second).isdisjoint(dependents):
            return None
        try:
            launch = trace(members)
        except NotFusable:
            return None
        fused = merge(first.scheduler, members)
        self._replace(first, second, fused, dependents)
        context.current().launches[fused] = launch
        return fused

    def _dependents(
        self, first: BaseSchedulerNode, second: BaseSchedulerNode
    ) -> list[BaseSchedulerNode]:
        """The nodes between the two that need the first, however indirectly."""
        found = {first: None}
        for node in filter(None, self._slots[self.position[first] + 1 : self.position[second]]):
            if not needs(node).isdisjoint(found):
                found[node] = None
        return [*found][1:]

    def _replace(
        self,
        first: BaseSchedulerNode,
        second: BaseSchedulerNode,
        fused: BaseSchedulerNode,
        after: list[BaseSchedulerNode],
    ) -> None:
        """`after` is what `_dependents` gave before the two were merged."""
        start, stop = self.position.pop(first), self.position.pop(second)
        moved = set(after)
        before = [node for node in self._slots[start + 1 : stop] if node not in moved]
        self._slots[start : stop + 1] = window = [None, *before, fused, *after]
        self.position.update({node: start + at for at, node in enumerate(window) if node})
