"""Updates in one kernel the counters that a model's layers keep, such as a cache's length."""

import collections

from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode, SchedulerNode

from slang_inductor.lowering import context
from slang_inductor.lowering.fusion.order import Order, needs
from slang_inductor.lowering.fusion.rules import MOST_BUFFERS
from slang_inductor.lowering.inductor.compat import stream_of
from slang_inductor.lowering.tracing import kernels


def _is_counter(node: BaseSchedulerNode) -> bool:
    members = node.get_nodes()
    return node.has_aliasing_or_mutation() and all(
        isinstance(each, SchedulerNode)
        and isinstance(getattr(each.node, "data", None), ir.Pointwise)
        and each.group[1] == (1, 1)
        for each in members
    )


def gather(nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    """Nothing waits for them, so they can all come last."""
    if not context.current().decodes:
        return nodes
    order, awaited = Order(nodes), {each for node in nodes for each in needs(node)}
    groups = collections.defaultdict(list)
    for node in nodes:
        if node not in awaited and node not in context.current().unrolled and _is_counter(node):
            groups[node.get_device(), stream_of(node)].append(node)
    for group in groups.values():
        for start in range(0, len(group) - 1, MOST_BUFFERS // 2):
            some = group[start : start + MOST_BUFFERS // 2]
            order.join(some, kernels.trace([each for n in some for each in n.get_nodes()], ()))
    return order.nodes
