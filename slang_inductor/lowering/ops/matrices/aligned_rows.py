"""Copies a matrix with long rows of an odd width, such as GPT-2's logits, to rows that are aligned.

Tiles read other rows one element at a time, and read each many times. The copy fuses with the
kernel that computes the matrix, and then takes its place.
"""

import copy

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Node

from slang_inductor.codegen.schedules.lanes import WIDEST_ACCESS
from slang_inductor.lowering import context
from slang_inductor.lowering.inductor import compat
from slang_inductor.lowering.ops.matrices.operands import Operand

_SHORTEST_ROW, _LEAST_REUSE = 1024, 256


class AlignedCopies(dict[tuple[Node, str], Operand]):
    """By the node and the buffer of the matrix. Its transpose shares the copy."""


def with_aligned_rows(matrix: Operand, node: Node, reuse: sympy.Expr) -> Operand:
    """`reuse` is how many products each element takes part in."""
    layout = matrix.layout
    lanes = WIDEST_ACCESS // layout.dtype.itemsize
    if len(layout.size) != 2 or 1 not in layout.stride or compat.size_hint(reuse) < _LEAST_REUSE:
        return matrix
    order = 1 if layout.stride[1] == 1 else -1
    rows, width, stride, _ = map(sympy.sympify, (*layout.size[::order], *layout.stride[::order]))
    width, stride = sympy.sympify(width), sympy.sympify(stride)
    is_odd = width.is_number and stride.is_number and width >= _SHORTEST_ROW and stride % lanes
    if rows == 1 or not is_odd:
        return matrix
    while node.target is torch.ops.aten.permute.default:
        node = node.all_input_nodes[0]
    strides, copies = [width + -width % lanes, sympy.S.One], context.ledger(AlignedCopies, V.graph)
    if (key := (node, matrix.name)) not in copies:
        made = ir.Pointwise.create(
            device=layout.device,
            dtype=layout.dtype,
            inner_fn=lambda place: matrix.load(place[::order]),
            ranges=[rows, width],
        )
        made.realize()
        made.data.data.freeze_layout_with_exact_strides(strides)
        copies[key] = Operand(made)
    aligned = copy.copy(copies[key])
    aligned.size = layout.size
    aligned.layout = ir.FixedLayout(layout.device, layout.dtype, layout.size, strides[::order])
    return aligned
