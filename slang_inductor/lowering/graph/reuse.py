"""Lets a kernel write its result over an input that nothing needs afterwards."""

from typing import Any

from torch._inductor import ir
from torch._inductor.codegen.wrapper import can_match_buffer_size
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V

from slang_inductor.ir import Scope, Store
from slang_inductor.lowering.tracing import kernels
from slang_inductor.lowering.tracing.kernels import BoundKernel


def in_place(node: BaseSchedulerNode, launch: BoundKernel) -> BoundKernel:
    """Tells the wrapper of each reuse, so this comes before the node's outputs are allocated."""
    kernel, scheduler = launch.kernel, V.graph.scheduler
    names = dict(zip(kernel.buffers, launch.buffers, strict=True))
    spare = {
        own: buffer
        for own in kernel.buffers
        if own not in kernel.writes
        and names[own] in node.last_usage
        and (buffer := _reusable(names[own]))
    }
    for store in kernel.effects:
        if not isinstance(store, Store) or store.scope is not Scope.ELEMENT:
            continue
        if sum(access.buffer == store.buffer for access in kernel.accesses) > 1:
            continue
        output = scheduler.name_to_buf.get(names[store.buffer])
        if output not in node.get_outputs() or not _owns_its_memory(output):
            continue
        for own, buffer in spare.items():
            # Each thread then replaces only what it has itself read.
            same_places = all(a.index == store.index for a in kernel.accesses if a.buffer == own)
            if same_places and can_match_buffer_size(buffer.node, output.node):
                V.graph.wrapper_code.codegen_inplace_reuse(buffer.node, output.node)
                launch = kernels.with_one_buffer(launch, names[store.buffer], names[own])
                del spare[own]
                break
    return launch


def _owns_its_memory(buffer: Any) -> bool:
    layout = buffer.node.get_output_spec()
    return type(layout) is ir.FixedLayout and not (buffer.get_aliases() or buffer.get_mutations())


def _reusable(name: str) -> Any:
    scheduler = V.graph.scheduler
    buffer = scheduler.name_to_donated_buffer.get(name) or scheduler.name_to_buf.get(name)
    if buffer is None or not (
        V.graph.wrapper_code.can_reuse(buffer.node) and _owns_its_memory(buffer)
    ):
        return None
    has_views = any(
        name in out.get_aliases() for user in buffer.users for out in _outputs(user.node)
    )
    return buffer if buffer.can_free() and not has_views else None


def _outputs(node: Any) -> list[Any]:
    return node.get_outputs() if isinstance(node, BaseSchedulerNode) else []
