"""Gathers independent kernels that differ only in their size, such as an optimizer's.

That saves the cost of each launch. In a recorded region there is none, so those are left apart.
"""

import collections
import dataclasses
import math

import sympy
from torch._inductor.scheduler import (
    BaseSchedulerNode,
    Scheduler,
    SchedulerNode,
)

from slang_inductor.ir import Axis, Index, Store
from slang_inductor.lowering import context
from slang_inductor.lowering.fusion.order import merge, needs
from slang_inductor.lowering.inductor.compat import stream_of
from slang_inductor.lowering.tracing import kernels
from slang_inductor.lowering.tracing.kernels import BoundKernel

_FEWEST = 4
# Gathering new tensors that are larger would hold too many of them at once.
_LARGEST_NEW_TENSOR = 1 << 16


def generalised(launch: BoundKernel) -> BoundKernel:
    """Makes the size of a kernel with at most one axis a parameter, and orders its stores."""
    order = [*launch.kernel.buffers]
    stores = [effect for effect in launch.kernel.effects if isinstance(effect, Store)]
    stores.sort(key=lambda store: order.index(store.buffer))
    kernel = dataclasses.replace(launch.kernel, effects=tuple(stores))
    if not kernel.parallel:
        return dataclasses.replace(launch, kernel=kernel)
    [axis] = kernel.parallel
    sized = dataclasses.replace(kernel, parallel=(Axis(axis.name, Index.of("size0")),))
    return dataclasses.replace(launch, kernel=sized, sizes=(sympy.Integer(axis.size.constant),))


def _key(node: BaseSchedulerNode) -> object:
    members = node.get_nodes()
    if node.is_reduction() or context.current().describe(node.get_device()).owns_memory:
        return None
    if not all(isinstance(each, SchedulerNode) and not each.is_template() for each in members):
        return None
    launch = kernels.lower(node)
    if launch is None or launch.sizes or launch.kernel.checks or len(launch.kernel.axes) > 1:
        return None
    created = {
        name
        for each in members
        if not each.node.get_mutation_names()
        for name in each.get_buffer_names()
    }
    if created - launch.internal and (launch.kernel.rows.constant or 0) > _LARGEST_NEW_TENSOR:
        return None
    return node.get_device(), dataclasses.replace(generalised(launch).kernel, name="")


def gather(scheduler: Scheduler, nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    """Nodes at one depth cannot depend on each other. Those behind an ATen call are left."""
    depths: dict[BaseSchedulerNode, float] = {}
    groups = collections.defaultdict(list)
    for node in nodes:
        deepest = max(map(depths.__getitem__, needs(node)), default=0)
        depths[node] = math.inf if node.is_extern() else deepest + 1
        if depths[node] < math.inf and (key := _key(node)):
            groups[depths[node], stream_of(node), key].append(node)

    for group in groups.values():
        if len(group) >= _FEWEST:
            batch = merge(scheduler, [member for node in group for member in node.get_nodes()])
            context.current().batches[batch] = group
    merged = dict.fromkeys(scheduler.name_to_fused_node[node.get_first_name()] for node in nodes)
    return scheduler.topological_sort_schedule([*merged])
