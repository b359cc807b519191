"""Products with a few rows, as in decoding. We run those even where there is a vendor library."""

from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import ir
from torch.fx import Node

from slang_inductor.codegen.passes.thin import SHORTEST_SUM
from slang_inductor.codegen.schedules import thin as schedules
from slang_inductor.lowering import context
from slang_inductor.lowering.memory.overlaps import contents
from slang_inductor.lowering.ops.matrices.operands import DTYPES
from slang_inductor.lowering.passes import sharing

aten = torch.ops.aten


@dataclass(frozen=True)
class ThinProduct:
    rows: int
    depth: int
    outputs: int
    source: str
    """The buffer that holds its rows."""
    is_deep: bool
    """Whether the weights of one output lie side by side."""


def suits(product: Node, is_packed: bool) -> bool:
    first, second = (each.meta["val"] for each in sharing.nodes_in(product.args[-2:]))
    sizes = *first.shape, *second.shape
    if len(sizes) != 4 or first.dtype not in DTYPES or not all(type(n) is int for n in sizes):
        return False
    rows, depth, _, outputs = sizes
    device = context.current().describe(first.device)
    return 0 < rows < outputs and depth >= SHORTEST_SUM and schedules.suits(rows, is_packed, device)


def keep_residual(node: Node, value: Any) -> None:
    """A sum that several ops use is stored by the product that it adds. Inductor would leave each
    of them to add up all earlier layers' results.
    """
    is_sum = node.target is aten.add.Tensor and context.current().thin_results
    if is_sum and isinstance(loops := contents(value), ir.Pointwise):
        results = context.current().thin_results
        uses = sum(not sharing.is_view(use) for use in sharing.uses(node))
        if uses > 1 and value.get_numel() in map(results.get, loops.get_read_names()):
            value.realize()
