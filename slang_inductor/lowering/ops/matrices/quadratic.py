"""Attention as products and a softmax, which store every score. It serves where tiles cannot.

Its results and its operands in a backward are those of the tiles.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops

from slang_inductor.lowering import context
from slang_inductor.lowering.ops.matrices.attention_call import AttentionCall, Source
from slang_inductor.lowering.ops.matrices.operands import DTYPES, Position, is_less, summed

LARGEST_HEAD = 128
_SHARED_BYTES = 32768


def is_needed(call: AttentionCall, query: Any) -> bool:
    device, sizevars = context.current().describe(query.get_device()), V.graph.sizevars
    heads = [sizevars.guard_int(each.size[-1]) for each in (call.key, call.value)]
    fits = max(heads) <= LARGEST_HEAD and device.shared_bytes >= _SHARED_BYTES
    return not (fits and query.get_dtype() in DTYPES)


class _Scores:
    def __init__(self, call: AttentionCall, layout: ir.FixedLayout) -> None:
        self.call, self.device, self.dtype = call, layout.device, layout.dtype
        self.wide = torch.promote_types(layout.dtype, torch.float32)
        self.size = [*call.query.size[:-1], call.key.size[-2]]
        self._products = self.pairs(call.query, call.key)

    def constant(self, number: float) -> Any:
        return ops.constant(number, self.wide)

    def pairs(self, of_queries: Source, of_keys: Source) -> Source:
        def factors(place: Position, inner: Position) -> tuple[Any, Any]:
            *heads, query, key = place
            shared = self.call.shared(of_keys, heads)
            return of_queries.load([*heads, query, *inner]), of_keys.load([*shared, key, *inner])

        return Source.of(summed(self.size, of_keys.size[-1:], factors, self.wide))

    def scaled(self, place: Position) -> Any:
        return self._products.load(place) * self.constant(self.call.scale)

    def final(self, place: Position) -> Any:
        call, score, hidden = self.call, self.scaled(place), self.constant(-math.inf)
        if call.modified:
            score = ops.to_dtype(call.modified(place, score), self.wide)
        if call.mask:
            bias = call.mask.broadcast(place)
            score = (
                ops.where(ops.eq(bias, hidden), hidden, score) if call.modified else score + bias
            )
        return ops.where(is_less(place[-2], place[-1]), hidden, score) if call.causal else score

    def kept(self, place: Position, value: Any) -> Any:
        call, (*heads, query, key) = self.call, place
        if not call.seed:
            return value
        position = ops.index_expr(query * self.size[-1] + key, torch.int64)
        is_kept = ops.ge(ops.rand(call.seed.load(heads), position), call.dropout)
        return value * ops.where(is_kept, 1 / (1 - call.dropout) if call.dropout < 1 else 0.0, 0.0)

    def map(self, size: Position, dtype: torch.dtype, value: Callable[[Position], Any]) -> Any:
        return ir.Pointwise.create(
            device=self.device,
            dtype=dtype,
            inner_fn=lambda place: ops.to_dtype(value(place), dtype, self.wide),
            ranges=[*size],
        )

    def over_keys(self, kind: Any, term: Callable[[Position], Any]) -> Source:
        kinds, ranges = (self.device, self.wide, self.wide), (self.size[:-1], self.size[-1:])
        found = ir.Reduction.create(*kinds, lambda row, key: term([*row, *key]), *ranges, kind)
        return Source.of(found)

    def weighted(self, weights: Source, lines: Source, dtype: torch.dtype, by_key: bool) -> Any:
        """Sums the lines of each key for a query, or those of each query for a key."""

        def factors(outer: Position, inner: Position) -> tuple[Any, Any]:
            *heads, own, element = outer
            place = [*heads, *inner, own] if by_key else [*heads, own, *inner]
            return weights.load(place), lines.load(
                [*self.call.shared(lines, heads), *inner, element]
            )

        size = [*self.size[:-2], self.size[-1 if by_key else -2], lines.size[-1]]
        return summed(size, lines.size[-2:-1], factors, dtype)


def forward(call: AttentionCall, layout: ir.FixedLayout) -> list[Any]:
    scores = _Scores(call, layout)
    peaks = scores.over_keys("max", scores.final)

    def unless_hidden(row: Position, value: Any, otherwise: float) -> Any:
        return ops.where(ops.eq(peaks.load(row), -math.inf), scores.constant(otherwise), value)

    def raised(place: Position) -> Any:
        return unless_hidden(place[:-1], ops.exp(scores.final(place) - peaks.load(place[:-1])), 0)

    totals = scores.over_keys("sum", raised)

    def weight(place: Position) -> Any:
        row = place[:-1]
        return scores.kept(place, unless_hidden(row, raised(place) / totals.load(row), call.empty))

    def log_sum(row: Position) -> Any:
        return peaks.load(row) + ops.log(totals.load(row))

    by_row: Sequence[Callable[[Position], Any]] = (
        lambda row: unless_hidden(
            row, log_sum(row) * scores.constant(call.log_unit), math.inf + call.empty
        ),
        lambda row: unless_hidden(
            row, ops.exp(log_sum(row) - peaks.load(row)) / totals.load(row), 1
        ),
        lambda row: peaks.load(row) * scores.constant(call.log_unit),
    )
    weights = Source.of(scores.map(scores.size, scores.dtype, weight))
    result = scores.weighted(weights, call.value, scores.dtype, by_key=False)
    return [result, *(scores.map(scores.size[:-1], scores.wide, each) for each in by_row)]


def _add_at(
    sums: Any, size: Position, position: Callable[..., Position], term: Callable[..., Any]
) -> None:
    adding = ir.Scatter(
        device=sums.get_device(),
        dtype=sums.get_dtype(),
        inner_fn=term,
        ranges=[*size],
        output_indexer=position,
        scatter_mode="atomic_add",
    )
    buffer = ir.ComputedBuffer(name=None, layout=ir.MutationLayoutSHOULDREMOVE(sums), data=adding)
    buffer.name = V.graph.register_buffer(buffer)
    V.graph.register_operation(buffer)


def gradients(call: AttentionCall, layouts: Sequence[ir.FixedLayout]) -> list[Any]:
    assert call.gradient and call.log_sum and call.delta
    scores, log_sums, deltas = _Scores(call, layouts[0]), call.log_sum, call.delta
    slopes = scores.pairs(call.gradient, call.value)

    def weight(place: Position) -> Any:
        log_sum = log_sums.load(place[:-1]) * scores.constant(1 / call.log_unit)
        return ops.exp(scores.final(place) - log_sum)

    def arguments(place: Position) -> tuple[Position, Any, Any]:
        slope = scores.kept(place, slopes.load(place)) - deltas.load(place[:-1])
        return place, scores.scaled(place), weight(place) * slope

    def where_seen(function: Callable[..., Any] | None) -> Callable[[Position], Any]:
        def value(place: Position) -> Any:
            if function is None:
                return arguments(place)[-1]
            found = ops.to_dtype(function(*arguments(place)), scores.wide)
            return ops.where(ops.eq(weight(place), 0.0), scores.constant(0), found)

        return value

    for sums, position, term, _ in call.contributions:
        _add_at(sums, scores.size, lambda at, p=position: p(*arguments(at)), where_seen(term))
    slope = where_seen(call.slope)
    scaled, weights = (
        Source.of(scores.map(scores.size, scores.dtype, each))
        for each in (
            lambda place: slope(place) * scores.constant(call.scale),
            lambda place: scores.kept(place, weight(place)),
        )
    )
    return [
        scores.weighted(scaled, call.key, layouts[0].dtype, by_key=False),
        scores.weighted(scaled, call.query, layouts[1].dtype, by_key=True),
        scores.weighted(weights, call.gradient, layouts[2].dtype, by_key=True),
    ]
