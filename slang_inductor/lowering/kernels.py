"""A fused node of Inductor's scheduler as a kernel, with the arguments to call it with."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import sympy
from torch._inductor.scheduler import BaseSchedulerNode, SchedulerNode
from torch._inductor.virtualized import V
from torch.fx import Node

from slang_inductor.ir import Axis, Kernel, Load, Scope, Store
from slang_inductor.lowering.axes import CommonAxes
from slang_inductor.lowering.handler import KernelHandler
from slang_inductor.runtime.graph import Origin

_LONGEST_NAME = 80
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n\s*(.*)')


@dataclass(frozen=True)
class Launch:
    """The arguments are in the order of the kernel's parameters."""

    kernel: Kernel
    origin: Origin
    buffers: tuple[str, ...]
    sizes: tuple[sympy.Expr, ...]
    scalars: tuple[sympy.Basic | str, ...]
    internal: frozenset[str]
    """Buffers that fusion made needless."""


def origin_of(nodes: Iterable[BaseSchedulerNode]) -> Origin:
    graph_nodes: list[Node] = sorted({each for node in nodes for each in node.node.get_origins()})
    ops, lines = [], []
    for each in graph_nodes:
        op = each.meta.get("original_aten") or each.target
        if each.op == "call_function" and not getattr(op, "is_view", False):
            ops.append(getattr(op, "overloadpacket", op).__name__.strip("_"))
            lines += _FRAME.findall(each.meta.get("stack_trace") or "")[-1:]
    shown = (f"{path}:{number}: {code}" for path, number, code in lines)
    return Origin(tuple(dict.fromkeys(ops)), tuple(dict.fromkeys(shown)))


def _loops(node: SchedulerNode, row_size: sympy.Expr, scope: Scope) -> list[sympy.Expr]:
    parallel, reduced = node.get_ranges()
    return [*parallel, *reduced, *([row_size] if scope is Scope.ROW else [])]


def _run_body(node: SchedulerNode, variables: Sequence[sympy.Expr]) -> None:
    parallel, reduced = map(len, node.get_ranges())
    node._body(variables[:parallel], variables[parallel : parallel + reduced])


def lower(fused: BaseSchedulerNode) -> Launch | None:
    """Returns None if the node has no elements, or nothing to do."""
    scheduler = V.graph.scheduler
    nodes = fused.get_nodes()
    device, (rows, row_size) = max(nodes, key=lambda node: node.is_reduction()).group
    if rows * row_size == 0:
        return None
    scopes = {
        node: Scope.ROW if row_size != 1 and node.group[1] == (rows, 1) else Scope.ELEMENT
        for node in nodes
    }
    loops = {node: _loops(node, row_size, scopes[node]) for node in nodes}
    axes = CommonAxes(rows, row_size, loops.values())
    members = fused.get_operation_names()
    internal = {
        name
        for name in fused.get_buffer_names()
        if scheduler.can_buffer_be_removed_through_fusion(name, members)
    }
    handler = KernelHandler(axes, device, internal)
    for node in nodes:
        variables = axes.loop_variables(loops[node])
        handler.run(functools.partial(_run_body, node, variables), scopes[node])

    def declare(symbols: Iterable[sympy.Symbol]) -> list[Axis]:
        return [Axis(symbol.name, handler.symbols.index(axes.sizes[symbol])) for symbol in symbols]

    origin = origin_of(nodes)
    name = re.sub(r"[^a-zA-Z0-9]+", "_", "_".join(("slang", *(origin.ops or ["copy"]))))
    kernel = handler.new.finish(name[:_LONGEST_NAME], declare(axes.parallel), declare(axes.reduced))
    if not kernel.effects:
        return None
    return Launch(
        _with_generic_names(kernel),
        origin,
        tuple(kernel.buffers),
        tuple(handler.symbols.sizes[name] for name in kernel.sizes),
        tuple(handler.symbols.scalars[scalar.name] for scalar in kernel.scalars),
        frozenset(internal),
    )


def _with_generic_names(kernel: Kernel) -> Kernel:
    """Renames the buffers, so that like layers share one kernel."""
    inputs = [name for name in kernel.buffers if name not in kernel.writes]
    outputs = [name for name in kernel.buffers if name in kernel.writes]
    names = {name: f"in{n}" for n, name in enumerate(inputs)}
    names |= {name: f"out{n}" for n, name in enumerate(outputs)}

    def rename(nodes: tuple) -> tuple:
        return tuple(
            dataclasses.replace(n, buffer=names[n.buffer]) if isinstance(n, Load | Store) else n
            for n in nodes
        )

    return dataclasses.replace(kernel, values=rename(kernel.values), effects=rename(kernel.effects))
