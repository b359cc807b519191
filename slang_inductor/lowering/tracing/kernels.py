"""A fused node of Inductor's scheduler as a kernel, with the arguments to call it with."""

import dataclasses
import functools
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

import sympy
from torch._inductor.scheduler import BaseSchedulerNode, SchedulerNode
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V

from slang_inductor.ir import Apply, Axis, Kernel, Load, Scope, Store, with_product
from slang_inductor.ir.folding import Folding, folded
from slang_inductor.lowering import context
from slang_inductor.lowering.ops.algorithm_node import AlgorithmNode
from slang_inductor.lowering.tracing.axes import CommonAxes
from slang_inductor.lowering.tracing.handler import KernelHandler, NotFusable
from slang_inductor.lowering.tracing.origins import origin_of
from slang_inductor.program.model import Origin

_LONGEST_NAME = 80


@dataclass(frozen=True)
class BoundKernel:
    """A kernel with the graph's buffers and sizes, in the order of the kernel's parameters."""

    kernel: Kernel
    origin: Origin
    buffers: tuple[str, ...]
    sizes: tuple[sympy.Expr, ...]
    scalars: tuple[sympy.Basic | str, ...]
    internal: frozenset[str]
    """Buffers that fusion made needless."""


class _Member:
    """One of a kernel's nodes. A transposed one runs along the kernel's rows in its outer loops."""

    def __init__(
        self, node: SchedulerNode, rows: sympy.Expr, row_size: sympy.Expr, transposed: bool
    ) -> None:
        self.node, self.transposed = node, transposed
        own_rows, own_size = (row_size, rows) if transposed else (rows, row_size)
        by_row = own_size != 1 and node.group[1] == (own_rows, 1)
        self.row_scope = Scope.COLUMN if transposed else Scope.ROW
        self.scope = self.row_scope if by_row else Scope.ELEMENT
        parallel, reduced = node.get_ranges()
        self.loops = [*parallel, *reduced, *([own_size] if by_row else [])]
        if transposed:
            self._outer, self._inner = _cut(self.loops, own_rows)
            self.loops = [*self._inner, *self._outer]

    def run(self, handler: KernelHandler, axes: CommonAxes) -> None:
        variables = axes.loop_variables(self.loops)
        if self.transposed:
            count = len(self._inner)
            (first, *inner), (*outer, last) = variables[:count], variables[count:]
            variables = [*outer, last * self._inner[0] + first, *inner]
        parallel, reduced = map(len, self.node.get_ranges())
        arguments = variables[:parallel], variables[parallel : parallel + reduced]
        handler.row_scope = self.row_scope
        handler.run(functools.partial(self.node._body, *arguments), self.scope)


def _cut(loops: list[sympy.Expr], points: sympy.Expr) -> tuple[list[sympy.Expr], list[sympy.Expr]]:
    """Cuts one loop in two, so that the outer loops have this many points."""
    for at, size in enumerate(loops):
        share = points / sympy_product(loops[:at])
        if share.is_integer and (size / share).is_integer:
            return [*loops[:at], share], [size / share, *loops[at + 1 :]]
    raise NotFusable


def lower(fused: BaseSchedulerNode) -> BoundKernel | None:
    """Returns None if the node has no elements, or nothing to do."""
    compilation = context.current()
    if fused not in compilation.launches:
        compilation.launches[fused] = trace(fused.get_nodes(), compilation.transposed)
    return compilation.launches[fused]


def trace(
    nodes: Sequence[SchedulerNode],
    transposed: Container[SchedulerNode],
    apart: Container[SchedulerNode] = (),
) -> BoundKernel | None:
    """Raises NotFusable unless what passes between `apart` and the others stays in its place."""
    if isinstance(algorithm := nodes[0].node, AlgorithmNode):
        handler = KernelHandler(algorithm.axes, algorithm.get_device(), set())
        handler.run(functools.partial(algorithm.trace, handler), Scope.ELEMENT)
        return finish(handler, algorithm.axes, nodes)
    upright = (node for node in nodes if node not in transposed)
    device, (rows, row_size) = max(upright, key=lambda node: node.is_reduction()).group
    if rows * row_size == 0:
        return None
    members = [_Member(node, rows, row_size, node in transposed) for node in nodes]
    axes = CommonAxes(rows, row_size, (member.loops for member in members))
    handler = KernelHandler(axes, device, internal_buffers(nodes))
    for member in members:
        others = (node for node in nodes if (node in apart) != (member.node in apart))
        handler.doubted = {name for node in others for name in node.get_buffer_names()}
        member.run(handler, axes)
    return finish(handler, axes, nodes)


def internal_buffers(nodes: Sequence[SchedulerNode]) -> set[str]:
    operations = {node.get_name() for node in nodes}
    return {
        name
        for node in nodes
        for name in node.get_buffer_names()
        if V.graph.scheduler.can_buffer_be_removed_through_fusion(name, operations)
    }


def finish(
    handler: KernelHandler, axes: CommonAxes, nodes: Sequence[SchedulerNode]
) -> BoundKernel | None:
    def declare(symbols: Iterable[sympy.Symbol]) -> list[Axis]:
        return [Axis(symbol.name, handler.symbols.index(axes.sizes[symbol])) for symbol in symbols]

    origin = origin_of(nodes)
    name = re.sub(r"[^a-zA-Z0-9]+", "_", "_".join(("slang", *(origin.ops or ["copy"]))))
    kernel = handler.new.finish(name[:_LONGEST_NAME], declare(axes.parallel), declare(axes.reduced))
    if _computes_a_factor(kernel) or isinstance(handler.new, Folding):
        kernel = folded(kernel)
    if not kernel.effects:
        return None
    return BoundKernel(
        _with_generic_names(with_product(kernel)),
        origin,
        tuple(kernel.buffers),
        tuple(handler.symbols.sizes[name] for name in kernel.sizes),
        tuple(handler.symbols.scalars[scalar.name] for scalar in kernel.scalars),
        frozenset(handler.internal),
    )


def _computes_a_factor(kernel: Kernel) -> bool:
    terms = (value for value in kernel.values if isinstance(value, Apply) and value.op == "dot")
    return any(not isinstance(kernel.values[at], Load) for term in terms for at in term.operands)


def with_one_buffer(launch: BoundKernel, kept: str, dropped: str) -> BoundKernel:
    """The launch for when two of its buffers are the same memory."""
    own = dict(zip(launch.buffers, launch.kernel.buffers, strict=True))
    kernel = _renamed(
        launch.kernel, {name: kept if real == dropped else real for real, name in own.items()}
    )
    return dataclasses.replace(
        launch, kernel=_with_generic_names(kernel), buffers=tuple(kernel.buffers)
    )


def _with_generic_names(kernel: Kernel) -> Kernel:
    """Renames the buffers, so that like layers share one kernel."""
    inputs = [name for name in kernel.buffers if name not in kernel.writes]
    outputs = [name for name in kernel.buffers if name in kernel.writes]
    names = {name: f"in{n}" for n, name in enumerate(inputs)}
    return _renamed(kernel, names | {name: f"out{n}" for n, name in enumerate(outputs)})


def _renamed(kernel: Kernel, names: dict[str, str]) -> Kernel:
    def rename(nodes: tuple) -> tuple:
        return tuple(
            dataclasses.replace(n, buffer=names[n.buffer]) if isinstance(n, Load | Store) else n
            for n in nodes
        )

    return dataclasses.replace(kernel, values=rename(kernel.values), effects=rename(kernel.effects))
