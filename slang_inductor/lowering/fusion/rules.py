"""Which nodes can share a kernel, given that Inductor has found their memory accesses to agree."""

from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode

from slang_inductor.lowering import context
from slang_inductor.lowering.memory import writes

# Slang's and the drivers' time for one kernel grows with the square of its buffers.
MOST_BUFFERS = 128


def has_too_many_buffers(first: BaseSchedulerNode, second: BaseSchedulerNode) -> bool:
    """Counts those that the two read and did not make themselves."""
    reads = (dep.name for node in (first, second) for dep in node.read_writes.reads)
    return len({*reads} - {*first.get_buffer_names(), *second.get_buffer_names()}) > MOST_BUFFERS


def _scans(fused: BaseSchedulerNode) -> list[BaseSchedulerNode]:
    return [n for n in fused.get_nodes() if isinstance(getattr(n.node, "data", None), ir.Scan)]


def has_product(fused: BaseSchedulerNode) -> bool:
    return not context.current().products.isdisjoint(fused.get_buffer_names())


def _is_epilogue(product: BaseSchedulerNode, other: BaseSchedulerNode) -> bool:
    follows = not other.ancestors.isdisjoint(product.get_operation_names())
    return follows and not other.is_reduction() and other.group[1] == (product.group[1][0], 1)


def can_fuse(first: BaseSchedulerNode, second: BaseSchedulerNode) -> bool:
    if any(each.is_template() or each in context.current().unrolled for each in (first, second)):
        return False
    if has_too_many_buffers(first, second) or writes.race(
        [*first.get_nodes(), *second.get_nodes()]
    ):
        return False
    calls, names = context.current().calls, (*first.get_buffer_names(), *second.get_buffer_names())
    if any(calls[name].results > 1 for name in names if name in calls):
        return False  # `unrolling` fuses these.
    if has_product(first) or has_product(second):
        return has_product(first) and _is_epilogue(first, second)
    if not first.is_reduction():
        first, second = second, first
    rows, row_size = first.group[1]
    other = second.group[1]
    if not first.is_reduction():
        return bool(other == (rows, row_size))
    scans, other_scans = _scans(first), _scans(second)
    if not second.is_reduction():
        # A scan's parts would each repeat the work that belongs to the whole row.
        return bool(other == (rows * row_size, 1) or (other == (rows, 1) and not scans))
    if bool(scans) != bool(other_scans):
        return False
    # A kernel makes one pass of scans, so none may wait for another.
    own = {scan.get_name() for scan in scans + other_scans}
    return other == (rows, row_size) and not any(s.ancestors & own for s in scans + other_scans)
