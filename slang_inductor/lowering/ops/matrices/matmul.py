"""Matrix products as reductions, which the code generator recognises and runs in tiles."""

from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V, ops
from torch.fx import Node
from torch.utils._sympy.functions import CeilDiv

from slang_inductor.lowering import context
from slang_inductor.lowering.memory.overlaps import contents
from slang_inductor.lowering.ops.matrices import thin, unpacking
from slang_inductor.lowering.ops.matrices.aligned_rows import with_aligned_rows
from slang_inductor.lowering.ops.matrices.operands import (
    Operand,
    Position,
    Unpacked,
    is_less,
    summed,
)

aten = torch.ops.aten

_LONGEST_EXACT_SUM = 2**24 // 128**2  # of products of int8, in float32


def is_thin(node: Node) -> bool:
    return thin.suits(node, unpacking.has_packed_weights(node))


def _factor(tensor: Any, node: Node, reuse: sympy.Expr) -> Operand | Unpacked:
    is_packed = (V.graph.current_node, node) in unpacking.current().factors
    if is_packed and isinstance(loops := contents(tensor), ir.Pointwise) and loops.get_read_names():
        return Unpacked(tensor)
    return with_aligned_rows(Operand(tensor), node, reuse)


def product(first: Any, second: Any) -> Any:
    *_, first_node, second_node = (node := V.graph.current_node).args
    a = _factor(first, first_node, second.get_size()[-1])
    b = _factor(second, second_node, first.get_size()[-2])

    def factors(outer: Position, inner: Position) -> tuple[Any, Any]:
        *batch, row, column = outer
        return a.load([*batch, row, *inner]), b.load([*batch, *inner, column])

    result = summed([*a.size[:-1], b.size[-1]], a.size[-1:], factors)
    if isinstance(a, Operand) and is_thin(node):
        rows, depth, outputs = map(int, (*a.size, b.size[-1]))
        is_deep = second_node.meta["val"].stride(0) == 1
        described = thin.ThinProduct(rows, depth, outputs, a.name, is_deep)
        compilation = context.current()
        compilation.thin_products[result.get_name()], compilation.decodes = described, True
        compilation.thin_results[result.get_name()] = rows * outputs
    return result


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
    if is_thin(V.graph.current_node):
        context.current().thin_results[result.get_name()] = result.get_numel()
    return result


def whole_product(first: Any, second: Any) -> Any:
    """Of int8, which float16 holds. Its sum is cut into parts that are exact in float32."""
    a, b = Operand(first), Operand(second)
    (rows, depth), columns = a.size, b.size[1]
    is_short = V.graph.sizevars.statically_known_leq(depth, _LONGEST_EXACT_SUM)
    length = depth if is_short else sympy.Integer(_LONGEST_EXACT_SUM)
    is_even = is_short or V.graph.sizevars.statically_known_multiple_of(depth, length)

    def factors(outer: Position, inner: Position) -> tuple[Any, ...]:
        part, row, column = outer
        at = part * length + inner[0]

        def load(operand: Operand, place: Position) -> Any:
            def read() -> Any:
                return ops._unwrap(operand.load(place))

            found = read() if is_even else ops.masked(is_less(at, depth), read, 0)
            return ops.to_dtype(found, torch.float16, torch.int8)

        return load(a, [row, at]), load(b, [at, column])

    parts = sympy.S.One if is_short else CeilDiv(depth, length)
    sums = summed([parts, rows, columns], [length], factors, torch.float32)
    whole = lowerings[torch.ops.prims.convert_element_type.default](sums, torch.int32)
    return lowerings[aten.sum.dim_IntList](whole, [0], dtype=torch.int32)
