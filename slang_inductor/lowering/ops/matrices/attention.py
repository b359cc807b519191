"""Our attention ops as nodes of Inductor's scheduler, each of which is one kernel."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import CeilDiv, FloorDiv

from slang_inductor.codegen.tiles.attention import MASK_BLOCK
from slang_inductor.ir import Algorithm, Axis, DType
from slang_inductor.lowering import context
from slang_inductor.lowering.ops.algorithm_node import AlgorithmNode
from slang_inductor.lowering.ops.matrices.operands import Operand, Position
from slang_inductor.lowering.tracing.axes import NamedAxes
from slang_inductor.lowering.tracing.elementwise import Ref
from slang_inductor.lowering.tracing.handler import KernelHandler

ALTERED = 2048  # As in attention/scores.slang.
# Beyond this, the gradients of a key and of a value do not fit in registers together.
_LARGEST_JOINT_HEADS = 128

_Part = Literal["forward", "queries", "keys", "decoding"]


class Source(NamedTuple):
    """An operand as the kernel sees it, and the buffers that its elements come from."""

    names: tuple[str, ...]
    size: Position
    load: Callable[[Position], Any]

    @classmethod
    def of(cls, tensor: Any) -> "Source":
        operand = Operand(tensor)
        return cls((operand.name,), operand.size, operand.load)


@dataclasses.dataclass
class AttentionCall:
    query: Source
    key: Source
    value: Source
    mask: Source | None
    """As a bias."""
    seed: Source | None
    dropout: float
    causal: bool
    scale: float
    summary: Source | None
    gradient: Source | None = None
    log_sum: Source | None = None
    delta: Source | None = None


class AttentionNode(AlgorithmNode):
    def __init__(
        self, call: AttentionCall, part: _Part, layouts: dict[int, ir.FixedLayout]
    ) -> None:
        self._call, self._part = call, part
        *heads, queries, depth = call.query.size
        *_, keys, width = call.value.size
        axes = NamedAxes(
            {f"axis{at}": size for at, size in enumerate(heads)},
            {"query": queries, "key": keys, "depth": _fixed(depth), "width": _fixed(width)},
        )
        sources = (each for each in vars(call).values() if isinstance(each, Source))
        super().__init__(axes, (name for source in sources for name in source.names), layouts)

    def trace(self, handler: KernelHandler) -> None:
        heads, (query, key, depth, width) = self.axes.parallel, self.axes.own
        values = {name: each.value.at for name, each in self._operands().items()}
        options = ("causal", self._part) if self._call.causal else (self._part,)
        axes = (Axis(a.name, handler.symbols.index(self.axes.sizes[a])) for a in self.axes.own)
        name = "decoding" if self._part == "decoding" else "attention"
        algorithm = Algorithm(name, (*values,), (*values.values(),), options, (*axes,))
        state = handler.new.add(algorithm)
        places = {
            "forward": [(query, width), (query,), (query,)],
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

        def shared(operand: Source) -> list[sympy.Expr]:
            pairs = zip(heads, call.query.size, operand.size, strict=False)
            return [
                at if own == size else FloorDiv(at, FloorDiv(size, own)) for at, size, own in pairs
            ]

        found = {
            "query": call.query.load([*heads, query, depth]),
            "key": call.key.load([*shared(call.key), key, depth]),
            "value": call.value.load([*shared(call.value), key, width]),
            "scale": ops.constant(call.scale, torch.float32),
        }
        if call.mask:
            place = [*heads, query, key][-len(call.mask.size) :]
            found["bias"] = call.mask.load(place)
        if call.mask and call.summary:
            blocks = [FloorDiv(at, MASK_BLOCK) for at in place[-2:]]
            found["summary"] = call.summary.load([*place[:-2], *blocks])
        if call.seed:
            sizes = [*call.query.size[:-1], call.key.size[-2]]
            flat = ir.FixedLayout(self.get_device(), torch.int64, sizes).make_indexer()
            draw = ops.rand(
                call.seed.load([0]), ops.index_expr(flat([*heads, query, key]), torch.int64)
            )
            factor = 1 / (1 - call.dropout) if call.dropout < 1 else 0.0
            found["keep"] = ops.where(ops.ge(draw, call.dropout), factor, 0.0)
        if call.gradient and call.log_sum and call.delta:
            found["gradient"] = call.gradient.load([*heads, query, width])
            found["log_sum"] = call.log_sum.load([*heads, query])
            found["delta"] = call.delta.load([*heads, query])
        return found


def _fixed(size: sympy.Expr) -> sympy.Expr:
    return sympy.Integer(V.graph.sizevars.guard_int(size))


def _as_bias(mask: Any) -> Source:
    given = Source.of(mask)
    if mask.get_dtype() is not torch.bool:
        return given
    return given._replace(load=lambda place: ops.where(given.load(place), 0.0, -math.inf))


def _summarise(mask: Source, device: torch.device) -> Source:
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
        visible, altered = (ops.to_dtype(ops.ne(bias, n), torch.int32) for n in (-math.inf, 0.0))
        return visible + altered * ops.constant(ALTERED, torch.int32)

    blocks = [*outer, CeilDiv(queries, MASK_BLOCK), CeilDiv(keys, MASK_BLOCK)]
    sides = [sympy.Integer(MASK_BLOCK)] * 2
    kinds = device, torch.int32, torch.int32
    return Source.of(ir.Reduction.create(*kinds, count, blocks, sides, "sum"))


def call_of(arguments: Sequence[Any], summarised: bool = True) -> AttentionCall:
    query, key, value, mask, seed, dropout, causal, scale, _, *more = arguments
    mask, summary = None if mask is None else _as_bias(mask), None
    if mask and summarised:
        summaries = context.current().mask_summaries
        if (source := V.graph.current_node.args[3]) not in summaries:
            summaries[source] = _summarise(mask, query.get_device())
        summary = summaries[source]
    operands = Source.of(query), Source.of(key), Source.of(value), mask, seed and Source.of(seed)
    return AttentionCall(*operands, dropout, causal, scale, summary, *map(Source.of, more))


def result_layouts() -> list[ir.FixedLayout]:
    examples = V.graph.current_node.meta["val"]
    return [ir.FallbackKernel.tensor_to_layout(each) for each in examples]


def results(call: AttentionCall, part: _Part, layouts: dict[int, ir.FixedLayout]) -> list[Any]:
    return [*map(ir.TensorBox.create, AttentionNode(call, part, layouts).get_outputs())]


def backward(*arguments: Any) -> list[Any]:
    call, (query, key, value) = call_of(arguments), result_layouts()
    joint = _fixed(key.size[-1]) + _fixed(value.size[-1]) <= _LARGEST_JOINT_HEADS
    gradients = results(call, "queries", {0: query})
    for layouts in [{0: key, 1: value}] if joint else [{0: key}, {1: value}]:
        gradients += results(call, "keys", layouts)
    return gradients
