"""Which memory a buffer's name stands for, and which of it a node of the scheduler uses."""

import collections
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.dependencies import WeakDep
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from slang_inductor.lowering import context
from slang_inductor.lowering.tracing.kernels import BoundKernel
from slang_inductor.planning.copies import Op


def locate(name: str) -> tuple[str, sympy.Expr]:
    """The buffer that owns the memory, and the byte at which `name` starts in it."""
    name = V.graph.scheduler.mutation_real_name.get(name, name)
    layout = getattr(V.graph.name_to_buffer.get(name), "layout", None)
    if not isinstance(layout, ir.NonOwningLayout):
        return name, sympy.S.Zero
    root, offset = locate(layout.view.get_name())
    return root, offset + layout.view.get_layout().offset * layout.dtype.itemsize


def roots(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(locate(name)[0] for name in names))


def layout_of(name: str) -> Any:
    return V.graph.get_buffer(name).get_layout()


def _elements(layout: Any) -> sympy.Expr:
    """From the first element to the last."""
    pairs = zip(layout.size, layout.stride, strict=True)
    span = sympy.Add(1, *((size - 1) * stride for size, stride in pairs))
    count = sympy_product(layout.size)
    return span * sympy.Min(count, 1) if count == 0 or free_unbacked_symbols(count) else span


def extent(name: str) -> tuple[sympy.Expr, sympy.Expr]:
    """The first byte and the end. `as_strided` may reach outside an input's own elements."""
    own = layout_of(name)
    layouts = [own, *context.current().strided_views.get((V.graph.name, name), ())]
    starts = [each.offset * each.dtype.itemsize for each in layouts]
    stops = [(each.offset + _elements(each)) * each.dtype.itemsize for each in layouts]
    return (
        (sympy.S.Zero, stops[0])
        if len(layouts) == 1
        else (sympy.Min(0, *starts), sympy.Max(*stops))
    )


def is_dense(name: str) -> bool:
    """Whether all bytes from its first element to its last are its own."""
    buffer, layout = V.graph.name_to_buffer.get(name), layout_of(name)
    if buffer is not None and buffer.should_allocate():
        return True
    return bool(
        V.graph.sizevars.statically_known_equals(_elements(layout), sympy_product(layout.size))
    )


def is_plain_aten(node: BaseSchedulerNode) -> bool:
    """Such a call uses its tensors only while it runs, and only on the current stream."""
    op = getattr(node.node, "op_overload", None)
    name = getattr(node.node, "python_kernel_name", None) or ""
    is_aten = isinstance(op, torch._ops.OpOverload) and op.namespace == "aten"
    return is_aten or name.startswith("extern_kernels.") or isinstance(node.node, ir.MultiOutput)


class Aliases:
    """The views that ATen calls have returned so far. We know that they overlap, but not how."""

    def __init__(self) -> None:
        self.groups: dict[str, set[str]] = collections.defaultdict(set)

    def note(self, node: BaseSchedulerNode) -> None:
        for output in node.get_outputs() if node.is_extern() else ():
            if not isinstance(output.node.layout, ir.NoneLayout | ir.NonOwningLayout):
                names = roots([output.get_name(), *output.get_aliases()])
                if len(names) > 1:
                    merged = set(names).union(*(self.groups[name] for name in names))
                    self.groups.update(dict.fromkeys(merged, merged))

    def closure(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted({each for name in names for each in self.groups.get(name, [name])}))


def host_op(node: BaseSchedulerNode, aliases: Aliases) -> Op:
    reads = roots(dep.name for dep in node.read_writes.reads if not isinstance(dep, WeakDep))
    mutated = roots(name for output in node.get_outputs() for name in output.get_mutations())
    return Op(False, reads, (*roots(node.get_buffer_names()), *aliases.closure(mutated)))


def device_op(node: BaseSchedulerNode, launch: BoundKernel) -> Op:
    kernel = launch.kernel
    names = dict(zip(kernel.buffers, launch.buffers, strict=True))
    covers = []
    for member in node.get_nodes():
        if member.node.get_mutation_names() and not isinstance(member.node.data, ir.Scatter):
            [root] = roots(member.get_buffer_names())
            counts = (
                sympy_product(each) for each in (member.node.data.get_size(), layout_of(root).size)
            )
            if is_dense(root) and V.graph.sizevars.statically_known_equals(*counts):
                covers.append(root)
    reads, writes = (
        roots(names[own] for own in sorted(used)) for used in (kernel.reads, kernel.writes)
    )
    return Op(True, reads, writes, tuple(covers))
