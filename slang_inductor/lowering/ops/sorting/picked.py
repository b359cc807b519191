"""The batch of products that `experts.py` leaves, each with a matrix that an index picks."""

from typing import Any

import torch
from torch._inductor.virtualized import ops

from slang_inductor.lowering.ops.matrices.operands import Operand, Position, summed


def product(first: Any, second: Any, picks: Any, dtype: torch.dtype) -> Any:
    a, b = Operand(first), Operand(second)
    chosen = picks and Operand(picks)

    def factors(outer: Position, inner: Position) -> tuple[Any, Any]:
        batch, row, column = outer
        matrix = batch
        if chosen:
            matrix = ops.indirect_indexing(chosen.load([batch]), b.size[0], False, False)
        return a.load([batch, row, *inner]), b.load([matrix, *inner, column])

    return summed([*a.size[:-1], b.size[-1]], a.size[-1:], factors, dtype)
