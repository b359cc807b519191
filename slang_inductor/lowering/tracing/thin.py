"""Traces thin products, the norm before them and the maps after them as one kernel."""

import functools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

import sympy
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.virtualized import V

from slang_inductor.dtypes import from_torch
from slang_inductor.ir import Constant, Index, Kernel, Load, Range, Scope, Store
from slang_inductor.ir.folding import ANY_SIZE, Folding, simplified
from slang_inductor.lowering.tracing import kernels
from slang_inductor.lowering.tracing.axes import NamedAxes
from slang_inductor.lowering.tracing.elementwise import Ref, Traced
from slang_inductor.lowering.tracing.handler import KernelHandler, NotFusable
from slang_inductor.lowering.tracing.kernels import BoundKernel
from slang_inductor.lowering.tracing.symbolic import Symbols


class Misfit(Exception):
    """A node that reads, or overwrites, what belongs to another point."""

    def __init__(self, node: SchedulerNode) -> None:
        self.node = node


@dataclass(frozen=True)
class Shares:
    """Each of the `points` of a row has some outputs of each product, which lie `span` apart.

    >>> [*map(str, Shares(rows=1, points=256, span=32, depth=2048).outputs(512))]
    ['64*block + place', '64*block + place + 32']
    """

    rows: int
    points: int
    span: int
    depth: int

    @property
    def sizes(self) -> dict[str, int]:
        """Of the axes, without those of one point."""
        sizes = {"line": self.rows, "block": self.points // self.span, "place": self.span}
        return {name: size for name, size in sizes.items() if size > 1} | {"term": self.depth}

    def axis(self, name: str) -> Index:
        return Index.of(name if name in self.sizes else 0)

    def outputs(self, count: int) -> list[Index]:
        """A point's positions among all rows of a product that has so many in each."""
        own, start = count // self.points, self.axis("line") * count + self.axis("place")
        return [start + (self.axis("block") * own + at) * self.span for at in range(own)]


class _Facts(dict[str, Range]):
    def __missing__(self, size: str) -> Range:
        return ANY_SIZE


class _Symbols(Symbols):
    facts: _Facts

    def _index(self, expression: sympy.Expr) -> Index:
        return simplified(super()._index(expression), self.facts)


class _Handler(KernelHandler):
    """Inductor has checked none of these fusions, so each load must meet its own store."""

    def __init__(self, frame: Shares, nodes: Sequence[SchedulerNode]) -> None:
        *parallel, reduced = ((name, sympy.Integer(size)) for name, size in frame.sizes.items())
        self.axes = NamedAxes(dict(parallel), dict([reduced]))
        self.axes.reduced = self.axes.own
        super().__init__(self.axes, nodes[0].get_device(), kernels.internal_buffers(nodes))
        self._facts = _Facts({name: Range(0, size - 1) for name, size in frame.sizes.items()})
        self.new = Folding(Kernel("", (), (), (), ()), self._facts)
        self.symbols = symbols = _Symbols(self.new, self.axes.sizes)
        symbols.facts = self._facts
        self._own = {name for node in nodes for name in node.get_buffer_names()}
        self._values: dict[tuple[str, Index], int] = {}

    def run_at(self, node: SchedulerNode, scope: Scope, *flat: Index) -> None:
        """`flat` has a position among all its parallel points, and one among the reduced."""
        variables = [
            [self._variable(position, loops, at) for at in range(len(loops))]
            for position, loops in zip(flat, node.get_ranges(), strict=True)
        ]
        self.run(functools.partial(node._body, *variables), scope)

    def _variable(self, flat: Index, loops: Sequence[sympy.Expr], at: int) -> sympy.Expr:
        position = flat // math.prod(map(int, loops[at + 1 :])) % int(loops[at])
        return self.symbols.stand_in(simplified(position, self._facts))

    def load(self, name: str, index: sympy.Expr) -> Ref:
        if name not in self._own:
            return super().load(name, index)
        mask = None if self._mask is None else self.new.values[self._mask]
        if isinstance(mask, Constant) and not mask.value:
            return Ref(self.new.constant(from_torch(V.graph.get_dtype(name)), 0))
        if (value := self._values.get((name, self.symbols.index(index)))) is None:
            raise NotFusable
        return Ref(value)

    def store(self, name: str, index: sympy.Expr, value: Traced, mode: str | None = None) -> None:
        super().store(name, index, value, mode)
        place = self._stored_at[name]
        if mode is None and self._mask is None and not place.computed():
            self._values[name, place] = self._stored[name]
        self._stored.clear()

    def overwrites_anothers_input(self) -> bool:
        stored = {(e.buffer, e.index) for e in self.new.effects if isinstance(e, Store)}
        loaded = {(v.buffer, v.index) for v in self.new.values if isinstance(v, Load)}
        written = {buffer for buffer, _ in stored}
        return any(buffer in written for buffer, _ in loaded - stored)


def trace(
    nodes: Sequence[SchedulerNode], norm: Container[SchedulerNode], frame: Shares
) -> BoundKernel | None:
    handler, line, term = _Handler(frame, nodes), frame.axis("line"), frame.axis("term")
    for node in nodes:
        count = int(node.group[1][0]) // frame.rows
        try:
            if node not in norm:
                for position in frame.outputs(count):
                    scope = Scope.ELEMENT if node.is_reduction() else Scope.ROW
                    handler.run_at(node, scope, position, term)
            elif handler.internal.issuperset(node.get_buffer_names()):
                handler.run_at(
                    node, Scope.ELEMENT, line * count + term if count > 1 else line, term
                )
            else:
                raise NotFusable
        except NotFusable:
            raise Misfit(node) from None
        if handler.overwrites_anothers_input():
            raise Misfit(node)
    return kernels.finish(handler, handler.axes, nodes)
