"""The gradient of `cumprod` as one scan, which divides by nothing and so needs no care for zeros.

Element i gets the product before it times s[i], where s[i] = gradient[i] + x[i + 1] * s[i + 1].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.virtualized import ops
from torch.fx.experimental.symbolic_shapes import guard_or_false

from slang_inductor.lowering.ops.gathers import loops
from slang_inductor.lowering.ops.matrices.operands import Position, is_less

loops.library.define("cumprod_gradient(Tensor given, Tensor x, Tensor result, int dim) -> Tensor")
gradient_op = torch.ops.slang_vulkan.cumprod_gradient.default


@torch.library.register_fake(gradient_op, lib=loops.library)
def _(given: Tensor, *_: Any) -> Tensor:
    return given.new_empty(given.shape)


def stand_in(
    original: Callable[..., Tensor], given: Tensor, x: Tensor, dim: int, result: Tensor
) -> Tensor:
    """ATen's own, when it is traced, may take several ops for each position along `dim`."""
    is_short = x.dim() == 0 or guard_or_false(x.numel() == 0) or guard_or_false(x.size(dim) == 1)
    is_differentiated = torch.is_grad_enabled() or torch._C._are_functorch_transforms_active()
    if is_short or is_differentiated or not result.is_floating_point():
        return original(given, x, dim, result)
    return gradient_op(given, x, result, dim % x.dim())


def gradient(given: Any, x: Any, result: Any, dim: int) -> Any:
    size, dtype = given.get_size(), loops.computed(given.get_dtype())
    last = size[dim] - 1

    def load(tensor: Any, index: Position, at: Any) -> Any:
        return ops.to_dtype(tensor.make_loader()([*index[:dim], at, *index[dim + 1 :]]), dtype)

    def factor(index: Position) -> Any:
        return loops.masked([is_less(0, index[dim])], lambda: load(x, index, last - index[dim] + 1))

    def combine(earlier: Any, later: Any) -> tuple[Any, Any]:
        # The factors' product may overflow where the sum that it would scale is still zero.
        carried = ops.where(ops.eq(earlier[1], 0.0), earlier[1], earlier[1] * later[0])
        return earlier[0] * later[0], carried + later[1]

    _, backwards = ir.Scan.create(
        device=given.get_device(),
        dtypes=(dtype, dtype),
        inner_fns=(factor, lambda index: load(given, index, last - index[dim])),
        size=size,
        axis=dim,
        combine_fn=combine,
    )

    def scaled(index: Position) -> Any:
        has_earlier = is_less(0, index[dim])
        before = loops.masked([has_earlier], lambda: load(result, index, index[dim] - 1))
        return ops.where(has_earlier, before, 1.0) * load(backwards, index, last - index[dim])

    return loops.pointwise(given, size, scaled)
