"""Lowers `flex_attention` and its backward. Its functions of scores run inside our attention."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv

from slang_inductor.codegen.tiles.attention import LARGE_BLOCK, MASK_BLOCK
from slang_inductor.errors import UnsupportedError
from slang_inductor.lowering.ops.matrices import attention, quadratic
from slang_inductor.lowering.ops.matrices.attention_call import (
    AttentionCall,
    Contribution,
    Source,
    zeros_for_sums,
)
from slang_inductor.lowering.ops.matrices.operands import Operand, Position
from slang_inductor.lowering.ops.matrices.score_functions import Scattered, ScoreFunction

aten = torch.ops.aten
_PLACE = [torch.int32] * 4
_OPEN, _PARTIAL = 1, 1 + attention.ALTERED  # As summaries of a mask.
_WHOLE_SEQUENCE = 1 << 30  # The size of the one block that stands in for no block mask.
_LOG2_E = math.log2(math.e)


def _names(captured: Sequence[Any]) -> tuple[str, ...]:
    """Also puts them in memory."""
    return tuple(Operand(each).name for each in captured if isinstance(each, ir.TensorBox))


def _map(size: Position, like: Any, dtype: torch.dtype, value: Any) -> Any:
    return ir.Pointwise.create(
        device=like.get_device(), dtype=dtype, inner_fn=value, ranges=[*size]
    )


def _block_states(lists: Sequence[Any], columns: sympy.Expr) -> Source:
    """For each block, whether it is hidden, open or partly masked. The lists have the last two."""
    counts, indices, open_counts, open_indices = (each and Operand(each) for each in lists)

    def state(block: Position, entry: Position) -> Any:
        *row, column = block

        def if_listed(counts: Operand, indices: Operand, state: int) -> Any:
            at = sympy.Min(entry[0], indices.size[-1] - 1)
            is_listed = ops.lt(ops.index_expr(entry[0], torch.int32), counts.load(row))
            is_this = ops.eq(indices.load([*row, at]), ops.index_expr(column, torch.int32))
            found = (ops.constant(each, torch.int32) for each in (state, 0))
            return ops.where(ops.and_(is_listed, is_this), *found)

        partial = if_listed(counts, indices, _PARTIAL)
        return (
            ops.maximum(partial, if_listed(open_counts, open_indices, _OPEN))
            if open_counts
            else partial
        )

    longest = sympy.Max(*(each.size[-1] for each in (indices, open_indices) if each))
    kinds = lists[0].get_device(), torch.int32, torch.int32
    return Source.of(ir.Reduction.create(*kinds, state, [*counts.size, columns], [longest], "max"))


def _add_mask(
    call: AttentionCall, block_mask: Sequence[Any], captured: Sequence[Any], in_tiles: bool
) -> None:
    *_, height, width, graph = block_mask
    height, width = map(V.graph.sizevars.guard_int, (height, width))
    if height == width == _WHOLE_SEQUENCE:
        return
    names, size = _names(captured), [*call.query.size[:-1], call.key.size[-2]]
    function = ScoreFunction("mask_mod", graph, _PLACE, captured, block_mask[2].get_device())
    states = _block_states(block_mask[2:6], FloorDiv(size[-1] + width - 1, width))

    call.in_blocks = in_tiles and height % LARGE_BLOCK == width % LARGE_BLOCK == 0

    def state(heads: Position, query: Any, key: Any) -> Any:
        own = (at % n for at, n in zip(heads, states.size, strict=False))
        return states.load([*own, FloorDiv(query, height), FloorDiv(key, width)])

    def bias(place: Position) -> Any:
        is_seen = ops.to_dtype(function.value(function.results[0], place), torch.bool)
        if not call.in_blocks:
            found = state(place[:2], *place[2:])
            is_seen = ops.where(ops.eq(found, _PARTIAL), is_seen, ops.eq(found, _OPEN))
        return ops.where(is_seen, 0.0, -math.inf)

    def summary(blocks: Position) -> Any:
        if height % MASK_BLOCK or width % MASK_BLOCK:
            return ops.constant(_PARTIAL, torch.int32)
        found = state(blocks[:2], *(at * MASK_BLOCK for at in blocks[2:]))
        return ops.where(ops.eq(found, 0), ops.constant(attention.ALTERED, torch.int32), found)

    call.mask, call.only_hides = Source((*names, *states.names), size, bias), True
    call.summary = Source(states.names, size, summary)


def _call(
    operands: Sequence[Any], graph: Any, block_mask: Any, scale: Any, *captured: Sequence[Any]
) -> AttentionCall:
    query, key, value = map(Source.of, operands)
    if len({each.get_dtype() for each in operands}) > 1:
        raise UnsupportedError("flex_attention needs one dtype for its query, key and value.")
    if not isinstance(scale, int | float):  # It follows a dynamic size of the heads.
        scale = float(V.graph.sizevars.shape_env.evaluate_expr(scale))
    call = AttentionCall(query, key, value, scale, captured=_names(captured[0]))
    dtypes = [_wide(operands[0]), *_PLACE]
    function = ScoreFunction("score_mod", graph, dtypes, captured[0], operands[0].get_device())
    if not function.is_identity:
        call.modified = functools.partial(function.value, function.results[0])
    _add_mask(call, block_mask, captured[1], not quadratic.is_needed(call, operands[0]))
    return call


def _wide(tensor: Any) -> torch.dtype:
    return torch.promote_types(tensor.get_dtype(), torch.float32)


def forward(
    query: Any,
    key: Any,
    value: Any,
    graph: Any,
    block_mask: Any,
    scale: Any,
    _: Any,
    *captured: Any,
) -> tuple[Any, ...]:
    """Beside the result it gives each row's log sum and largest score, in powers of two."""
    call = _call((query, key, value), graph, block_mask, scale, *captured)
    layout = ir.FallbackKernel.tensor_to_layout(V.graph.current_node.meta["val"][0])
    rows, wide = layout.size[:-1], _wide(query)
    if quadratic.is_needed(call, query):
        result, log_sums, _, peaks = quadratic.forward(call, layout)
    else:
        by_row = {at: ir.FixedLayout(layout.device, wide, rows) for at in (1, 3)}
        result, log_sums, peaks = attention.results(call, "forward", {0: layout} | by_row)

    def in_binary(tensor: Any) -> Any:
        load = tensor.make_loader()

        def number(row: Position) -> Any:
            scaled = load(row) * ops.constant(_LOG2_E / call.log_unit, wide)
            return ops.where(ops.eq(scaled, math.inf), -math.inf, scaled)

        return _map(rows, query, wide, number)

    return result, in_binary(log_sums), in_binary(peaks)


def _contributions(function: ScoreFunction, result: Any, sums: Any) -> Iterator[Contribution]:
    def position(indices: Sequence[Any], *arguments: Any) -> Position:
        values = (function.value(each, *arguments) for each in indices)
        return [*map(ops.indirect_indexing, values, sums.get_size())]

    for indices, term in result if isinstance(result, list) else [Scattered((), result)]:
        own = functools.partial(position, indices), functools.partial(function.value, term)
        yield Contribution(sums, *own)


def backward(*arguments: Any) -> tuple[Any, ...]:
    query, key, value, result, log_sums, gradient, log_gradient, graph, joint, *rest = arguments
    block_mask, scale, _, *captured = rest
    call = _call((query, key, value), graph, block_mask, scale, *captured)
    *examples, captured_examples = V.graph.current_node.meta["val"]
    rows, wide, device = call.query.size[:-1], _wide(query), query.get_device()
    if gradient is None:
        gradient = lowering._full(0, device, query.get_dtype(), result.get_size())
    call.gradient = Source.of(gradient)
    call.log_sum, call.delta = _statistics(call, result, log_sums, log_gradient)

    function = ScoreFunction("score_mod", joint, [wide, *_PLACE, wide], captured[0], device)
    slope = function.results[0] or lowering._full(0, device, wide, [])
    call.slope = functools.partial(function.value, slope) if call.modified else None
    others = []
    for term, tensor, like in zip(
        function.results[5:], captured[0], captured_examples, strict=True
    ):
        sums = None if term is None or like is None else zeros_for_sums(tensor.get_size(), like)
        call.contributions += () if sums is None else (*_contributions(function, term, sums),)
        others.append(sums)
    if call.contributions and torch.are_deterministic_algorithms_enabled():
        raise UnsupportedError(
            "flex_attention adds up the gradients of captured tensors in no fixed order, and "
            "deterministic algorithms are on."
        )

    # Keys that several heads share get a gradient from each.
    layouts = [
        ir.FallbackKernel.tensor_to_layout(like)
        if [*operand.size[:2]] == [*rows[:2]]
        else ir.FixedLayout(device, wide, [*rows[:2], *operand.size[2:]])
        for operand, like in zip((call.query, call.key, call.value), examples, strict=True)
    ]
    path = quadratic if quadratic.is_needed(call, query) else attention
    pairs = zip(path.gradients(call, layouts), (query, key, value), strict=True)
    gradients = [_summed_like(*pair) for pair in pairs]
    casts = zip(others, captured_examples, strict=True)
    return *gradients, tuple(sums and lowering.to_dtype(sums, like.dtype) for sums, like in casts)


def _statistics(
    call: AttentionCall, result: Any, log_sums: Any, log_gradient: Any
) -> tuple[Source, Source]:
    """Each row's log sum as the kernels take it, and the mean of its weights' gradients."""
    rows, wide, gradient = call.query.size[:-1], _wide(result), call.gradient
    assert gradient
    results, given = result.make_loader(), log_sums.make_loader()

    def log_sum(row: Position) -> Any:
        scaled = given(row) * ops.constant(call.log_unit / _LOG2_E, wide)
        return ops.where(ops.eq(scaled, -math.inf), math.inf, scaled)

    def term(row: Position, element: Position) -> Any:
        return ops.to_dtype(results([*row, *element]), wide) * gradient.load([*row, *element])

    kinds = result.get_device(), wide, wide
    delta = ir.Reduction.create(*kinds, term, [*rows], result.get_size()[-1:], "sum")
    delta.realize()
    if log_gradient is not None:
        delta = lowering.sub(delta, lowering.mul(log_gradient, _LOG2_E))
    return Source.of(_map(rows, result, wide, log_sum)), Source.of(delta)


def _summed_like(gradient: Any, operand: Any) -> Any:
    (batch, heads, *rest), (own_batch, own_heads, *_) = gradient.get_size(), operand.get_size()
    if (batch, heads) != (own_batch, own_heads):
        split = own_batch, FloorDiv(batch, own_batch), own_heads, FloorDiv(heads, own_heads)
        gradient = lowering.sum_(lowering.view(gradient, [*split, *rest]), [1, 3])
    return lowering.to_dtype(gradient, operand.get_dtype())


LOWERINGS = {"flex_attention": forward, "flex_attention_backward": backward}
