"""What the lowerings in this folder share: operands in memory, and the sum of their products."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.virtualized import V, ops
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet

from slang_inductor.lowering import context

DTYPES = (torch.float32, torch.float16, torch.bfloat16)

Position = Sequence[sympy.Expr]


class Operand:
    """A tensor that is in memory. Each element is read many times, so none is computed inline."""

    def __init__(self, tensor: Any) -> None:
        node = ir.ExternKernel.realize_input(tensor)
        if not ir.is_storage_and_layout(node) or node.get_dtype() != _dtype_in_memory(node):
            node = ir.ExternKernel.copy_input(tensor)
        storage, self.layout = ir.as_storage_and_layout(node)
        self.name, self.size = storage.get_name(), self.layout.size

    def load(self, position: Position) -> Any:
        return ops.load(self.name, self.layout.make_indexer()(position))


class Unpacked:
    """A tensor that is computed from fewer bytes than it would take, wherever it is read."""

    def __init__(self, tensor: Any) -> None:
        self.size, self._dtype, self._load = (
            tensor.get_size(),
            tensor.get_dtype(),
            tensor.make_loader(),
        )

    def load(self, position: Position) -> Any:
        return ops.to_dtype(self._load(position), self._dtype, torch.float32)


def _dtype_in_memory(node: Any) -> torch.dtype:
    dtype: torch.dtype = V.graph.get_dtype(node.get_name())
    return dtype


def is_less(first: sympy.Expr | int, second: sympy.Expr | int) -> Any:
    return ops.lt(*(ops.index_expr(sympy.sympify(each), torch.int64) for each in (first, second)))


def credit_current_op(buffer: ir.Buffer) -> None:
    """Inductor would add the ops that made its operands, which have kernels of their own."""
    buffer.origins = OrderedSet([V.graph.current_node])


def summed(
    ranges: Position,
    depth: Position,
    factors: Callable[[Position, Position], tuple[Any, ...]],
    dtype: torch.dtype | None = None,
) -> Any:
    """A contiguous tensor of sums of products, by default of the current op's dtype.

    `factors` gives two loads. If it adds their mask, a term outside the mask is left out, where
    multiplying by the masked load's zero would make NaN of an infinity.
    """

    def term(outer: Position, inner: Position) -> Any:
        first, second, *present = factors(outer, inner)
        product = (ops.mul if dtype is torch.float64 else ops.dot)(first, second)
        return ops.where(*present, product, 0.0) if present else product

    results = V.graph.current_node.meta["val"]
    like = next(each for each in pytree.tree_leaves(results) if each is not None)
    result = ir.Reduction.create(
        device=like.device,
        dst_dtype=dtype or like.dtype,
        src_dtype=dtype or like.dtype,
        inner_fn=term,
        ranges=list(ranges),
        reduction_ranges=list(depth),
        reduction_type="sum",
    )
    if isinstance(result.data.data, ir.Reduction):  # A short sum is unrolled, and fuses freely.
        context.current().products.add(result.realize())
        result.data.data.freeze_layout()
        credit_current_op(result.data.data)
    return result
