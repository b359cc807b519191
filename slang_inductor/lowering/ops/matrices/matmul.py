"""Matrix products as reductions, which the code generator recognises and runs in tiles."""

from typing import Any

import torch
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V

from slang_inductor.lowering import context
from slang_inductor.lowering.ops.matrices.aligned_rows import with_aligned_rows
from slang_inductor.lowering.ops.matrices.operands import Operand, Position, summed

aten = torch.ops.aten


def product(first: Any, second: Any) -> Any:
    a, b = Operand(first), Operand(second)
    *_, first_node, second_node = V.graph.current_node.args
    a, b = (
        with_aligned_rows(a, first_node, b.size[-1]),
        with_aligned_rows(b, second_node, a.size[-2]),
    )

    def factors(outer: Position, inner: Position) -> tuple[Any, Any]:
        *batch, row, column = outer
        return a.load([*batch, row, *inner]), b.load([*batch, *inner, column])

    return summed([*a.size[:-1], b.size[-1]], a.size[-1:], factors)


def added_product(addend: Any, first: Any, second: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    def scaled(tensor: Any, factor: Any) -> Any:
        return tensor if factor == 1 else lowerings[aten.mul.Tensor](tensor, factor)

    if alpha == 0:  # Tracing has dropped the product, where eager is sure to.
        reason = "with alpha=0, ATen's kernel decides whether a NaN in the factors counts"
        context.current().fallback_reasons[V.graph.current_node.target.overloadpacket] = reason
        return None
    result = scaled(product(first, second), alpha)
    if beta != 0:  # Otherwise not even a NaN in the addend counts.
        # In one dimension or more, it cannot give way in type promotion.
        addend = lowerings[aten.expand.default](addend, result.get_size())
        result = lowerings[aten.add.Tensor](result, scaled(addend, beta))
    result.realize()
    return result
