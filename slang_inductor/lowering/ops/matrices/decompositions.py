"""What tracing makes of products and convolutions, on every target.

Each checks its operands first. Inductor then turns thin products into elementwise ops, and there
`beta * addend + alpha * product` would let in a NaN that a `beta` or `alpha` of zero keeps out.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.decomposition import decompositions as inductors
from torch.fx.experimental.symbolic_shapes import guard_or_false

from slang_inductor.lowering.ops.matrices import refusals

aten = torch.ops.aten

# With fewer multiplications in each matrix, ATen's `baddbmm` on the CPU does not call BLAS.
_FEWEST_FOR_BLAS = 400


def _left_whole(*_: Any, **__: Any) -> Any:
    return NotImplemented


def _product(op: Any, first: Tensor, second: Tensor) -> Any:
    refusals.check_product(op.overloadpacket.__name__, first, second)
    return inductors.get(op, _left_whole)(first, second)


def _added_product(
    op: Any, addend: Tensor, first: Tensor, second: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    rows = first.shape[1:-1] if op is aten.addbmm.default else first.shape[:-1]
    shape = rows if op is aten.addmv.default else (*rows, second.size(-1))
    refusals.check_added_product(op.overloadpacket.__name__, shape, addend, first, second)
    if not addend.is_complex() and any(isinstance(each, complex) for each in (beta, alpha)):
        return _through_aten(op, addend, first, second, beta, alpha)
    if not (addend.is_floating_point() or addend.is_complex()):
        beta, alpha = torch.sym_int(beta), torch.sym_int(alpha)
    if alpha == 0 and not _eager_calls_blas(op, first, second):
        return _through_aten(op, addend, first, second, beta, alpha)
    if beta == 0:
        addend = addend.new_zeros(())
    if alpha == 0:
        result = addend.expand(shape).clone(memory_format=torch.contiguous_format)
        return result if beta in (0, 1) else result * beta
    return inductors.get(op, _left_whole)(addend, first, second, beta=beta, alpha=alpha)


def _eager_calls_blas(op: Any, first: Tensor, second: Tensor) -> bool:
    """BLAS does not read the factors if `alpha` is zero. Some of ATen's other kernels do."""
    if first.device.type != "cpu" or first.dtype not in (torch.float32, torch.float64):
        return False
    multiplications = first.size(-2) * first.size(-1) * second.size(-1)
    return op is not aten.baddbmm.default or guard_or_false(multiplications >= _FEWEST_FOR_BLAS)


def _through_aten(
    op: Any, addend: Tensor, first: Tensor, second: Tensor, beta: Any, alpha: Any
) -> Any:
    if op is not aten.addmv.default:
        return NotImplemented
    # Inductor cannot call `addmv` itself, which it has always decomposed.
    column = addend.expand(first.size(0))[:, None]
    return torch.addmm(column, first, second[:, None], beta=beta, alpha=alpha).squeeze(1)


def _convolution(*arguments: Any) -> Any:
    refusals.check_convolution(*arguments)
    return NotImplemented


_PRODUCTS = aten.mm, aten.bmm, aten.mv, aten.dot
_ADDED_PRODUCTS = aten.addmm, aten.baddbmm, aten.addbmm, aten.addmv

TABLE: dict[Any, Callable[..., Any]] = {
    **{op.default: functools.partial(_product, op.default) for op in _PRODUCTS},
    **{op.default: functools.partial(_added_product, op.default) for op in _ADDED_PRODUCTS},
    # Inductor's thin products ignore `out_dtype`.
    **{op.dtype: _left_whole for op in (aten.mm, aten.bmm, aten.addmm)},
    aten.convolution.default: _convolution,
}
