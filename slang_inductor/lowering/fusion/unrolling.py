"""Fuses the nodes around a call whose operands or results have several components.

The call has N points, and a neighbour that works on `float3` has 3N. In the fused kernel each of
the N points runs that neighbour three times, so the call is made once.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler, SchedulerNode
from torch._inductor.utils import sympy_product

from slang_inductor.ir import Index, Scope
from slang_inductor.lowering import context
from slang_inductor.lowering.context import CallSite
from slang_inductor.lowering.fusion.order import Order, is_plain
from slang_inductor.lowering.tracing import kernels
from slang_inductor.lowering.tracing.axes import CommonAxes
from slang_inductor.lowering.tracing.elementwise import Ref, Traced
from slang_inductor.lowering.tracing.handler import KernelHandler, NotFusable
from slang_inductor.lowering.tracing.kernels import BoundKernel

_MOST_MEMBERS = 128
_ALWAYS_UNROLLED = 4
_COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def fuse(scheduler: Scheduler, nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    compilation, order = context.current(), Order(nodes)
    seeds = [each for node in nodes for each in node.get_nodes() if _has_components(each)]
    refused: set[frozenset[BaseSchedulerNode]] = set()
    for seed in seeds:
        node = scheduler.name_to_fused_node[seed.get_name()]
        if node not in compilation.unrolled and any(site.results > 1 for site in _sites([seed])):
            compilation.launches[node] = _trace([seed])
            compilation.unrolled.add(node)
    for seed in seeds:
        while True:
            node = scheduler.name_to_fused_node[seed.get_name()]
            pairs = (frozenset((node, other)) for other in _neighbours(node, order))
            if not any(_try(order, pair, refused) for pair in pairs):
                break
    return order.nodes


def _sites(nodes: Sequence[BaseSchedulerNode]) -> list[CallSite]:
    calls = context.current().calls
    return [calls[name] for node in nodes for name in node.get_buffer_names() if name in calls]


def _has_components(node: BaseSchedulerNode) -> bool:
    return any(max(site.operands, site.results) > 1 for site in _sites([node]))


def _neighbours(node: BaseSchedulerNode, order: Order) -> Iterator[BaseSchedulerNode]:
    """Other results of its calls come first, so that nothing can get between them."""
    names = {dep.name for dep in node.read_writes.reads_and_writes()}
    sites = set(_sites([node]))
    others = [each for each in order.nodes if each is not node] if is_plain(node) else []
    for other in sorted(others, key=lambda each: sites.isdisjoint(_sites([each]))):
        shares = any(dep.name in names for dep in other.read_writes.reads_and_writes())
        if (shares or not sites.isdisjoint(_sites([other]))) and is_plain(other):
            yield other


def _try(
    order: Order, pair: frozenset[BaseSchedulerNode], refused: set[frozenset[BaseSchedulerNode]]
) -> bool:
    def trace(members: list[SchedulerNode]) -> BoundKernel | None:
        refused.add(pair)  # Either way, there is no need to trace these two again.
        return _trace(members)

    first, second = sorted(pair, key=order.position.__getitem__)
    fused = None if pair in refused else order.try_merge(first, second, _MOST_MEMBERS, trace)
    if fused:
        context.current().unrolled.add(fused)
    return fused is not None


def _trace(nodes: Sequence[SchedulerNode]) -> BoundKernel | None:
    sites = _sites(nodes)
    points = sites[0].points
    if any(site.points != points for site in sites) or (points == 0 and len(nodes) > 1):
        raise NotFusable
    if points == 0:
        return None
    most = max(_ALWAYS_UNROLLED, *(max(site.operands, site.results) for site in sites))
    frames = [(points, sympy.S.One)]
    if reductions := [node for node in nodes if node.is_reduction()]:
        rows, row_size = reductions[0].group[1]
        count = _quotient(rows * row_size, points, most)
        frames = [(rows, row_size / count), (rows / count, row_size)]
    for rows, row_size in frames:
        if rows.is_integer and row_size.is_integer:
            try:
                return _trace_in(nodes, rows, row_size, most)
            except NotFusable:
                continue
    raise NotFusable


def _trace_in(
    nodes: Sequence[SchedulerNode], rows: sympy.Expr, row_size: sympy.Expr, most: int
) -> BoundKernel | None:
    members = [_Member(node, rows, row_size, most) for node in nodes]
    axes = CommonAxes(rows, row_size, (member.loops for member in members))
    handler = _Handler(axes, nodes)
    for member in members:
        member.run(handler, axes)
    return kernels.finish(handler, axes, nodes)


def _quotient(whole: sympy.Expr, part: sympy.Expr, most: int) -> int:
    count = whole / part
    if not (count.is_Integer and 0 < count <= most):
        raise NotFusable
    return int(count)


def _factors(loops: Sequence[sympy.Expr], count: int) -> list[int]:
    """How much of each loop is unrolled, if the innermost `count` points are."""
    factors = []
    for size in map(sympy.sympify, reversed(loops)):
        factor = count if (size / count).is_integer else _quotient(size, sympy.S.One, count)
        if count % factor:
            raise NotFusable
        factors.append(factor)
        count //= factor
    if count != 1:
        raise NotFusable
    return factors[::-1]


class _Member:
    def __init__(
        self, node: SchedulerNode, rows: sympy.Expr, row_size: sympy.Expr, most: int
    ) -> None:
        self._node = node
        parallel, reduced = node.get_ranges()
        own_rows, own_size = node.group[1]
        by_row = not node.is_reduction() and not (own_rows / (rows * row_size)).is_Integer
        self._scope = Scope.ROW if by_row else Scope.ELEMENT
        outer = rows if by_row or node.is_reduction() else rows * row_size
        inner = row_size if node.is_reduction() else sympy.S.One
        self._outer = _factors(parallel, _quotient(own_rows, outer, most))
        self._inner = _factors(reduced, _quotient(own_size, inner, most))
        pairs = zip((*parallel, *reduced), (*self._outer, *self._inner), strict=True)
        self.loops = [
            *(sympy.sympify(size) / factor for size, factor in pairs),
            *([row_size] if by_row else []),
        ]
        assert sympy_product(self.loops) == rows * row_size

    def run(self, handler: "_Handler", axes: CommonAxes) -> None:
        variables, count = axes.loop_variables(self.loops), len(self._outer)

        def positions(starts: Sequence[sympy.Expr], factors: list[int]) -> list[list[sympy.Expr]]:
            pairs = zip(starts, factors, strict=False)
            return [
                *map(list, itertools.product(*([n * at + k for k in range(n)] for at, n in pairs)))
            ]

        inner = positions(variables[count:], self._inner)
        for outer in positions(variables, self._outer):
            for at, each in enumerate(inner):
                handler.is_last_term = at == len(inner) - 1
                handler.run(functools.partial(self._node._body, outer, each), self._scope)


class _Handler(KernelHandler):
    """Inductor has checked none of these fusions, so each load must meet its own store."""

    def __init__(self, axes: CommonAxes, nodes: Sequence[SchedulerNode]) -> None:
        super().__init__(axes, nodes[0].get_device(), kernels.internal_buffers(nodes))
        self.row_scope = Scope.ROW if axes.reduced else Scope.ELEMENT
        self.is_last_term = True
        self._own = {name for node in nodes for name in node.get_buffer_names()}
        self._values: dict[tuple[str, Index], int] = {}
        self._terms: list[Ref] = []

    def load(self, name: str, index: sympy.Expr) -> Ref:
        if name not in self._own:
            return super().load(name, index)
        if (value := self._values.get((name, self.symbols.index(index)))) is None:
            raise NotFusable
        return Ref(value)

    def store(self, name: str, index: sympy.Expr, value: Traced, mode: str | None = None) -> None:
        if self.is_last_term:
            super().store(name, index, value, mode)
            self._values[name, self._stored_at[name]] = self._stored[name]

    def reduction(self, dtype: torch.dtype, src_dtype: torch.dtype, kind: Any, value: Any) -> Any:
        if self._axes.reduced and self.is_last_term and not self._terms:
            return super().reduction(dtype, src_dtype, kind, value)
        if kind not in _COMBINERS:
            raise NotFusable
        self._terms.append(self.to_dtype(value, src_dtype))
        if not self.is_last_term:
            return value
        total = functools.reduce(functools.partial(self.apply, _COMBINERS[kind]), self._terms)
        self._terms = []
        return super().reduction(dtype, src_dtype, kind, total) if self._axes.reduced else total
