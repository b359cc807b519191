"""Attention as nodes of Inductor's scheduler, each of which is one kernel that works in tiles."""

from typing import Any, Literal

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import CeilDiv, FloorDiv

from slang_inductor.codegen.tiles.attention import MASK_BLOCK, SCORE, SCORE_GRADIENT
from slang_inductor.ir import Algorithm, Apply, Axis, DType
from slang_inductor.lowering import context
from slang_inductor.lowering.ops.algorithm_node import AlgorithmNode
from slang_inductor.lowering.ops.matrices.attention_call import AttentionCall, Source
from slang_inductor.lowering.ops.matrices.operands import Position
from slang_inductor.lowering.tracing.axes import NamedAxes
from slang_inductor.lowering.tracing.elementwise import Ref
from slang_inductor.lowering.tracing.handler import KernelHandler

ALTERED = 2048  # As in attention/scores.slang.
# Beyond this, the gradients of a key and of a value do not fit in registers together. Joined
# teams keep no operand there.
_LARGEST_JOINT_HEADS, _LARGEST_IF_JOINED = 128, 256

_Part = Literal["forward", "queries", "keys", "decoding"]


class AttentionNode(AlgorithmNode):
    def __init__(
        self, call: AttentionCall, part: _Part, layouts: dict[int, ir.FixedLayout]
    ) -> None:
        self._call, self._part = call, part
        self._contributions = call.contributions if part == "queries" else ()
        *heads, queries, depth = call.query.size
        *_, keys, width = call.value.size
        axes = NamedAxes(
            {f"axis{at}": size for at, size in enumerate(heads)},
            {"query": queries, "key": keys, "depth": _fixed(depth), "width": _fixed(width)},
        )
        added_to = {each.sums.get_name(): each.sums for each in self._contributions}
        super().__init__(axes, call.reads, layouts, [*added_to.values()])

    def trace(self, handler: KernelHandler) -> None:
        heads, (query, key, depth, width) = self.axes.parallel, self.axes.own
        found = self._operands() | self._functions_of_scores(handler)
        values = {name: ops._unwrap(each).at for name, each in found.items()}
        call = self._call
        flags = {"causal": call.causal, "in blocks": call.in_blocks, "only hides": call.only_hides}
        flags[self._part] = True
        options = tuple(name for name, is_set in flags.items() if is_set)
        axes = (Axis(a.name, handler.symbols.index(self.axes.sizes[a])) for a in self.axes.own)
        name = "decoding" if self._part == "decoding" else "attention"
        algorithm = Algorithm(name, (*values,), (*values.values(),), options, (*axes,))
        state = handler.new.add(algorithm)
        places = {
            "forward": [(query, width), (query,), (query,), (query,)],
            "decoding": [(query, width), (query,), (query,)],
            "queries": [(query, depth)],
            "keys": [(key, depth), (key, width)],
        }[self._part]
        for at, buffer in self.used_results():
            result = Ref(handler.new.field(state, DType.FLOAT32, at))
            if self._part in ("queries", "keys") and at == 0:
                result = handler.apply("mul", result, Ref(values["scale"]))
            index = buffer.get_layout().make_indexer()([*heads, *places[at]])
            handler.store(buffer.get_name(), index, result)

    def _operands(self) -> dict[str, Any]:
        call, heads, (query, key, depth, width) = self._call, self.axes.parallel, self.axes.own
        found = {
            "query": call.query.load([*heads, query, depth]),
            "key": call.key.load([*call.shared(call.key, heads), key, depth]),
            "value": call.value.load([*call.shared(call.value, heads), key, width]),
            "scale": ops.constant(call.scale, torch.float32),
        }
        if call.empty and self._part == "forward":
            found["empty"] = ops.constant(call.empty, torch.float32)
        if call.mask:
            found["bias"] = call.mask.broadcast([*heads, query, key])
        if call.summary:
            blocks = (FloorDiv(at, MASK_BLOCK) for at in (query, key))
            found["summary"] = call.summary.broadcast([*heads, *blocks])
        if call.seed:
            found["seed"] = call.seed.load(heads)
            found["dropout"] = ops.constant(call.dropout, torch.float32)
        if call.gradient and call.log_sum and call.delta:
            found["gradient"] = call.gradient.load([*heads, query, width])
            found["log_sum"] = call.log_sum.load([*heads, query])
            found["delta"] = call.delta.load([*heads, query])
        return found

    def _functions_of_scores(self, handler: KernelHandler) -> dict[str, Any]:
        """Also traces the additions to other gradients."""
        call, place, found = self._call, [*self.axes.parallel, *self.axes.own[:2]], {}
        if not (call.modified or self._contributions):
            return {}
        score, gradient = (
            ops._wrap(Ref(handler.new.add(Apply(DType.FLOAT32, op, ()))))
            for op in (SCORE, SCORE_GRADIENT)
        )
        if call.modified:
            found["modified"] = ops.to_dtype(call.modified(place, score), torch.float32)
        if call.slope:
            found["slope"] = ops.to_dtype(call.slope(place, score, gradient), torch.float32)
        for sums, position, term, alone in self._contributions:
            index = sums.make_indexer()(position(place, score, gradient))
            value = ops.to_dtype(term(place, score, gradient), sums.get_dtype())
            ops.store(sums.get_name(), index, value, None if alone else "atomic_add")
            found.setdefault("slope", gradient)
        return found


def _fixed(size: sympy.Expr) -> sympy.Expr:
    return sympy.Integer(V.graph.sizevars.guard_int(size))


def summarise(mask: Source, device: torch.device) -> Source:
    """With it, kernels skip the blocks that are masked, and read no mask where none is."""
    *outer, queries, keys = mask.size

    def count(block: Position, within: Position) -> Any:
        place = [
            at * MASK_BLOCK + offset
            if V.graph.sizevars.statically_known_multiple_of(size, MASK_BLOCK)
            else sympy.Min(at * MASK_BLOCK + offset, size - 1)
            for at, offset, size in zip(block[-2:], within, (queries, keys), strict=True)
        ]
        bias = mask.load([*block[:-2], *place])
        hidden = float("-inf")
        visible, altered = (ops.to_dtype(ops.ne(bias, n), torch.int32) for n in (hidden, 0.0))
        return visible + altered * ops.constant(ALTERED, torch.int32)

    blocks = [*outer, CeilDiv(queries, MASK_BLOCK), CeilDiv(keys, MASK_BLOCK)]
    sides = [sympy.Integer(MASK_BLOCK)] * 2
    kinds = device, torch.int32, torch.int32
    return Source.of(ir.Reduction.create(*kinds, count, blocks, sides, "sum"))


def results(call: AttentionCall, part: _Part, layouts: dict[int, ir.FixedLayout]) -> list[Any]:
    made = AttentionNode(call, part, layouts).get_outputs()
    return [*map(ir.TensorBox.create, made[: len(layouts)])]


def gradients(call: AttentionCall, layouts: list[ir.FixedLayout]) -> list[Any]:
    query, key, value = layouts
    joins = query.dtype.itemsize == 2 and context.current().describe(query.device).joined_teams > 1
    most = _LARGEST_IF_JOINED if joins else _LARGEST_JOINT_HEADS
    joint = _fixed(key.size[-1]) + _fixed(value.size[-1]) <= most
    found = results(call, "queries", {0: query})
    for own in [{0: key, 1: value}] if joint else [{0: key}, {1: value}]:
        found += results(call, "keys", own)
    return found
