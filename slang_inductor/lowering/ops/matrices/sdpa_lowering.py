"""Lowers the ops that stand in for `scaled_dot_product_attention`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops

from slang_inductor.lowering import context
from slang_inductor.lowering.ops.matrices import attention, decoding, quadratic
from slang_inductor.lowering.ops.matrices.attention_call import (
    AttentionCall,
    Contribution,
    Source,
    zeros_for_sums,
)


def _as_bias(mask: Any) -> Source:
    given = Source.of(mask)
    if mask.get_dtype() is not torch.bool:
        return given
    return given._replace(load=lambda place: ops.where(given.load(place), 0.0, -math.inf))


def _call(arguments: Sequence[Any]) -> AttentionCall:
    query, key, value, mask, seed, dropout, causal, scale, _, *more = arguments
    call = AttentionCall(Source.of(query), Source.of(key), Source.of(value), scale)
    call.mask, call.seed = mask and _as_bias(mask), seed and Source.of(seed)
    call.dropout, call.causal = dropout, causal
    if more:
        call.gradient, call.log_sum, call.delta = map(Source.of, more)
    return call


def _summarised(call: AttentionCall, device: torch.device) -> AttentionCall:
    if call.mask is None:
        return call
    summaries = context.current().mask_summaries
    if (source := V.graph.current_node.args[3]) not in summaries:
        summaries[source] = attention.summarise(call.mask, device)
    return dataclasses.replace(call, summary=summaries[source])


def _layouts() -> list[ir.FixedLayout]:
    return [*map(ir.FallbackKernel.tensor_to_layout, V.graph.current_node.meta["val"])]


def forward(*arguments: Any, safe: bool = True) -> list[Any]:
    call, layouts = _call(arguments), _layouts()
    call.empty = 0.0 if safe else math.nan
    if quadratic.is_needed(call, arguments[0]):
        return quadratic.forward(call, layouts[0])[:3]
    keeps_log_sums = any(user.args[1:] != (0,) for user in V.graph.current_node.users)
    if not keeps_log_sums and decoding.suits(call, layouts[0].device):
        return [decoding.attend(call, layouts[0]), None, None]
    call = _summarised(call, layouts[0].device)
    return attention.results(call, "forward", dict(enumerate(layouts)))


def _gradients(call: AttentionCall, query: Any) -> list[Any]:
    layouts = _layouts()[:3]
    if quadratic.is_needed(call, query):
        return quadratic.gradients(call, layouts)
    return attention.gradients(_summarised(call, layouts[0].device), layouts)


def backward(*arguments: Any) -> list[Any]:
    return _gradients(_call(arguments), arguments[0])


def backward_with_mask(*arguments: Any) -> list[Any]:
    call, like = _call(arguments), V.graph.current_node.meta["val"][-1]
    size, scores = arguments[3].get_size(), [*call.query.size[:-1], call.key.size[-2]]
    alone = math.prod(size) == math.prod(scores) and not quadratic.is_needed(call, arguments[0])
    sums = zeros_for_sums(size, like, alone)
    own = (lambda place, *_: place[-len(size) :]), (lambda _, __, slope: slope)
    call.contributions = (Contribution(sums, *own, alone),)
    return [*_gradients(call, arguments[0]), lowering.to_dtype(sums, like.dtype)]
