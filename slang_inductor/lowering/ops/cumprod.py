"""The gradient of `cumprod` as one scan, which divides by nothing and so needs no care for zeros.

Element i gets the product before it times s[i], where s[i] = gradient[i] + x[i + 1] * s[i + 1].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops
from torch.fx.experimental.symbolic_shapes import guard_or_false

_library = torch.library.Library("slang_vulkan", "FRAGMENT")
# result[i] = terms[i] + factors[i] * result[i - 1]
_library.define("recurrence(Tensor factors, Tensor terms, int dim) -> Tensor")
recurrence_op = torch.ops.slang_vulkan.recurrence.default


@torch.library.register_fake(recurrence_op, lib=_library)
def _(factors: Tensor, terms: Tensor, dim: int) -> Tensor:
    return terms.new_empty(terms.shape)


def recurrence(factors: Any, terms: Any, dim: int) -> Any:
    def combine(earlier: Any, later: Any) -> tuple[Any, Any]:
        # The factors' product may overflow where the sum that it would scale is still zero.
        carried = ops.where(ops.eq(earlier[1], 0.0), earlier[1], earlier[1] * later[0])
        return earlier[0] * later[0], carried + later[1]

    settings = lowering._make_scan_inner(terms, axis=dim, dtype=None)
    settings["dtypes"] = (terms.get_dtype(),) * 2
    settings["inner_fns"] = factors.make_loader(), terms.make_loader()
    return ir.Scan.create(**settings, combine_fn=combine)[1]


def gradient(
    original: Callable[..., Tensor], given: Tensor, x: Tensor, dim: int, result: Tensor
) -> Tensor:
    """ATen's own, when it is traced, takes several ops for each position along `dim`."""
    is_short = x.dim() == 0 or guard_or_false(x.numel() == 0) or guard_or_false(x.size(dim) == 1)
    if is_short or not x.is_floating_point() or torch.is_grad_enabled():
        return original(given, x, dim, result)
    dim, dtype = dim % x.dim(), torch.promote_types(result.dtype, torch.float32)

    def moved_on(tensor: Tensor) -> Tensor:
        sides = [0, 0] * (x.dim() - 1 - dim) + [1, -1]
        return torch.ops.aten.constant_pad_nd(tensor.to(dtype), sides, 1)

    sums = recurrence_op(moved_on(x.flip(dim)), given.to(dtype).flip(dim), dim).flip(dim)
    return (moved_on(result) * sums).to(given.dtype)
