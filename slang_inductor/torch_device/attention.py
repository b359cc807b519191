"""Attention, caught above autograd. Below it, ATen would already have made it quadratic."""

import contextlib
import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from slang_inductor.errors import UnsupportedError
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.torch_device import layouts
from slang_inductor.torch_device.dispatch import Declined, unseen_by_dynamo
from slang_inductor.torch_device.ops.traced import TracedOp

OP = torch.ops.aten.scaled_dot_product_attention.default
_library = torch.library.Library("slang_vulkan", "IMPL")


@functools.cache
def _ours() -> ModuleType:
    """It imports Inductor, which a program with no attention need not wait for."""
    from slang_inductor.lowering.ops.matrices import sdpa

    for op in (sdpa.forward_op, sdpa.backward_op, sdpa.backward_with_mask_op):
        _library.impl(op, _or_refused(TracedOp(op)), "PrivateUse1", allow_override=True)
    return sdpa


def _or_refused(kernel: TracedOp) -> Any:
    @unseen_by_dynamo
    def run(*args: Any) -> Any:
        try:
            return kernel(*args)
        except Declined as declined:
            raise UnsupportedError(f"Attention has no kernel here: {declined}.") from None

    return run


def _is_regular(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> bool:
    """ATen's own op takes the rest, and refuses what is wrong."""
    if not 2 <= query.dim() == key.dim() == value.dim() or key.shape[:-1] != value.shape[:-1]:
        return False
    if attn_mask is not None and (
        is_causal or attn_mask.dtype not in (torch.bool, torch.float32, query.dtype)
    ):
        return False
    grouped = enable_gqa and query.dim() > 2 and key.size(-3) and not query.size(-3) % key.size(-3)
    own = 3 if grouped else 2
    return query.shape[:-own] == key.shape[:-own] and query.size(-1) == key.size(-1)


def _checked(*args: Any, **kwargs: Any) -> Tensor:
    sdpa, query = _ours(), args[0]
    for tensor in (each for each in args if isinstance(each, Tensor)):
        if not layouts.is_ours(tensor):
            raise layouts.mixed_devices(OP, tensor)
    sdpa.refusals.check_attention(*args, **kwargs)
    is_covered = sdpa.is_covered(streamed.current().description, layouts.DEVICE, args, kwargs)
    if not (is_covered and _is_regular(*args, **kwargs)):
        return OP._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    # As on CUDA, heads that were split from a row end up side by side again.
    order = [*range(query.dim())]
    if query.dim() == 4 and 0 < query.stride(1) < query.stride(2):
        order = [0, 2, 1, 3]
    return sdpa.attend(order, *args, **kwargs)


# Lowered as a whole, the checks become guards, and nothing is kept for a backward.
_whole = torch.library.Library("slang_eager", "DEF")
_whole.define(str(OP._schema).replace("aten::scaled_dot_product_", ""))
_whole.impl("attention", _checked, "CompositeImplicitAutograd")
_for_inference = TracedOp(torch.ops.slang_eager.attention.default)


def _is_plain(x: Tensor | None) -> bool:
    return x is None or (
        type(x) is Tensor and x.numel() > 0 and not (x.requires_grad or x.is_neg())
    )


def _is_transformed() -> bool:
    """A mode or a transform must see the ops that it is made of."""
    has_mode = torch._C._len_torch_dispatch_stack() or forward_ad._current_level >= 0
    return bool(has_mode) or torch._C._are_functorch_transforms_active()


@unseen_by_dynamo
def attend(*args: Any, **kwargs: Any) -> Tensor:
    drops = len(args) > 4 and args[4]
    if all(map(_is_plain, args[:4])) and not (drops or _is_transformed()):
        with contextlib.suppress(Declined):
            result: Tensor = _for_inference(*args, **kwargs)
            return result
    return _checked(*args, **kwargs)
