"""Attention with few queries, as in decoding. Its heads alone would leave most of a GPU idle.

So the keys are cut into parts, each of which counts as a head, and a second kernel merges their
results. Heads that share their keys become one head with more queries, which reads them once.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import CeilDiv, FloorDiv, ModularIndexing

from slang_inductor.codegen.counts import power_above, power_below
from slang_inductor.lowering import context
from slang_inductor.lowering.inductor import compat
from slang_inductor.lowering.ops.matrices import attention, sdpa
from slang_inductor.lowering.ops.matrices.attention_call import AttentionCall, Source
from slang_inductor.lowering.ops.matrices.operands import Operand, Position, is_less

_MOST_QUERIES = 16
_MOST_LINES = 16  # With more, matrix units are the faster if their groups fill the device.
_SHORTEST_PART = 64
_GROUPS_FOR_A_PROCESSOR = 4


def suits(call: AttentionCall, device: torch.device) -> bool:
    size, keys, is_known = call.query.size, call.key.size, V.graph.sizevars.statically_known_leq
    if call.causal or call.seed or len(size) < 3:
        return False
    if not is_known(size[-2], _MOST_QUERIES) or is_known(keys[-2], sdpa.FEW_KEYS):
        return False
    lines = compat.size_hint(FloorDiv(size[-3], keys[-3]) * size[-2])
    processors = context.current().describe(device).processors
    return lines <= _MOST_LINES or compat.size_hint(math.prod(size[:-2])) < processors


def attend(call: AttentionCall, layout: ir.FixedLayout) -> Any:
    context.current().decodes = True
    return _Parts(call, layout.device).merged(layout)


class _Parts:
    """A position in it is (*batch, head, part, line, element)."""

    def __init__(self, call: AttentionCall, device: torch.device) -> None:
        self._call = call
        *self._batch, heads, self._queries, _ = call.query.size
        self._keys = call.key.size[-2]
        is_alike = call.key.size[-3] == call.value.size[-3] and not (
            call.mask and len(call.mask.size) > 2 and call.mask.size[-3] != 1
        )
        self._heads = call.key.size[-3] if is_alike else heads
        self._sharing = FloorDiv(heads, self._heads)
        all_keys = compat.size_hint(math.prod([*self._batch, self._heads, self._keys]))
        groups = _GROUPS_FOR_A_PROCESSOR * context.current().describe(device).processors
        enough = power_above(compat.size_hint(self._keys))
        self.length = max(min(power_below(all_keys // groups), enough), _SHORTEST_PART)
        self._count = CeilDiv(self._keys, self.length)
        self._is_ragged = not V.graph.sizevars.statically_known_multiple_of(self._keys, self.length)
        self._outer = [*self._batch, self._heads, self._count]

    def _source(self, whole: Source | None, last: Position, load: Callable[..., Any]) -> Source:
        """`load` takes the batch as a list, and then the rest of a position."""
        rank, names = len(self._batch), whole.names if whole else ()
        return Source(names, [*self._outer, *last], lambda at: load([*at[:rank]], *at[rank:]))

    def _query_at(self, head: sympy.Expr, line: sympy.Expr) -> list[sympy.Expr]:
        own = FloorDiv(line, self._queries), ModularIndexing(line, 1, self._queries)
        return [head * self._sharing + own[0], own[1]]

    def _if_present(self, key: sympy.Expr, load: Callable[[], Any], otherwise: float) -> Any:
        if not self._is_ragged:
            return load()
        return ops.masked(is_less(key, self._keys), lambda: ops._unwrap(load()), otherwise)

    def _streamed(self, whole: Source) -> Source:
        def load(batch: list[sympy.Expr], head: Any, part: Any, line: Any, element: Any) -> Any:
            key = part * self.length + line
            own = FloorDiv(head, FloorDiv(self._heads, whole.size[-3]))
            return self._if_present(key, lambda: whole.load([*batch, own, key, element]), 0.0)

        return self._source(whole, [sympy.Integer(self.length), whole.size[-1]], load)

    def _cut(self) -> AttentionCall:
        call, lines = self._call, self._sharing * self._queries

        def query(batch: list[sympy.Expr], head: Any, _: Any, line: Any, element: Any) -> Any:
            return call.query.load([*batch, *self._query_at(head, line), element])

        def bias(batch: list[sympy.Expr], head: Any, part: Any, line: Any, key: Any) -> Any:
            place = [*batch, *self._query_at(head, line), part * self.length + key]
            return self._if_present(place[-1], lambda: _bias(call.mask, place), -math.inf)

        scores = [lines, sympy.Integer(self.length)]
        return dataclasses.replace(
            call,
            query=self._source(call.query, [lines, call.query.size[-1]], query),
            key=self._streamed(call.key),
            value=self._streamed(call.value),
            mask=self._source(call.mask, scores, bias),
        )

    def merged(self, layout: ir.FixedLayout) -> Any:
        """Each element finds its row's weights anew, so that all three sums are one kernel."""
        cut, device = self._cut(), layout.device
        rows = cut.query.size[:-1]
        layouts = [
            ir.FixedLayout(device, torch.float32, size)
            for size in ([*rows, layout.size[-1]], rows, rows)
        ]
        results, peaks, totals = map(
            Operand, attention.results(cut, "decoding", dict(enumerate(layouts)))
        )

        def over_parts(kind: Any, term: Callable[[Position, Position], Any]) -> Any:
            def inner(at: Position, part: Position) -> Any:
                *batch, head, query, _ = at
                line = ModularIndexing(head, 1, self._sharing) * self._queries + query
                return term(at, [*batch, FloorDiv(head, self._sharing), *part, line])

            ranges = [*layout.size], [self._count]
            kinds = device, torch.float32, torch.float32
            found = ir.Reduction.create(*kinds, inner, *ranges, kind)
            if isinstance(found.data.data, ir.Reduction):  # A short one is unrolled.
                found.realize()
            return found.make_loader()

        def weight(at: Position, row: Position) -> Any:
            return ops.exp(peaks.load(row) - largest(at))

        largest = over_parts("max", lambda _, row: peaks.load(row))
        total = over_parts("sum", lambda at, row: weight(at, row) * totals.load(row))
        weighted = over_parts("sum", lambda at, row: weight(at, row) * results.load([*row, at[-1]]))

        def result(at: Position) -> Any:
            mean = ops.where(ops.eq(total(at), 0.0), self._call.empty, weighted(at) / total(at))
            return ops.to_dtype(mean, layout.dtype, torch.float32)

        return ir.Pointwise.create(
            device=device, dtype=layout.dtype, inner_fn=result, ranges=[*layout.size]
        )


def _bias(mask: Source | None, place: Position) -> Any:
    return mask.broadcast(place) if mask else ops.constant(0.0, torch.float32)
