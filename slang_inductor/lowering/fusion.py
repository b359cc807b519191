"""Which nodes can share a kernel, given that Inductor has found their memory accesses to agree."""

from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode


def _scans(fused: BaseSchedulerNode) -> list[BaseSchedulerNode]:
    return [n for n in fused.get_nodes() if isinstance(getattr(n.node, "data", None), ir.Scan)]


def can_fuse(first: BaseSchedulerNode, second: BaseSchedulerNode) -> bool:
    if first.is_template() or second.is_template():
        return False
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
    names = {scan.get_name() for scan in scans + other_scans}
    return other == (rows, row_size) and not any(s.ancestors & names for s in scans + other_scans)
