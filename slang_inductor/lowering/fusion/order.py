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
        if len(members) > most_members or not self.can_join([first, second]):
            return None
        try:
            launch = trace(members)
        except NotFusable:
            return None
        return self.join([first, second], launch)

    def can_join(self, nodes: Sequence[BaseSchedulerNode]) -> bool:
        """Whether nothing must run between them."""
        dependents = self._dependents(nodes)
        is_together = len({(node.get_device(), stream_of(node)) for node in nodes}) == 1
        return is_together and all(needs(node).isdisjoint(dependents) for node in nodes)

    def join(
        self, nodes: Sequence[BaseSchedulerNode], launch: BoundKernel | None
    ) -> BaseSchedulerNode:
        """Makes one node of them, whose kernel is `launch`."""
        after, places = self._dependents(nodes), [*map(self.position.pop, nodes)]
        start, stop, moved = min(places), max(places), {*after, *nodes}
        members = (member for node in nodes for member in node.get_nodes())
        fused = merge(nodes[0].scheduler, sorted(members, key=lambda node: node.min_order))
        before = [node for node in self._slots[start:stop] if node not in moved]
        self._slots[start : stop + 1] = window = [
            *[None] * (len(nodes) - 1),
            *before,
            fused,
            *after,
        ]
        self.position.update({node: start + at for at, node in enumerate(window) if node})
        context.current().launches[fused] = launch
        return fused

    def _dependents(self, nodes: Sequence[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
        """The other nodes among them that need one of them, however indirectly."""
        places, found = [*map(self.position.__getitem__, nodes)], dict.fromkeys(nodes)
        for node in filter(None, self._slots[min(places) + 1 : max(places)]):
            if node not in found and not needs(node).isdisjoint(found):
                found[node] = None
        return [*found][len(nodes) :]
