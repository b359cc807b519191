"""Autocast, which casts the same ops to the same dtypes as it does on CUDA."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch._ops import OpOverload

from slang_inductor.torch_device import dispatch, layouts

KEY = "AutocastPrivateUse1"

_IN_16_BITS = """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear
    addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention"""
_IN_32_BITS = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow
    softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm
    cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
    upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d
    upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
    _upsample_lanczos2d_aa linalg_matrix_sqrth"""
_IN_32_BITS_UNLESS_TOLD = """prod softmax log_softmax cumprod cumsum linalg_vector_norm
    linalg_matrix_norm sum norm"""
_IN_THE_WIDEST = """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
    scatter_add"""

_Policy = Callable[[list[Any]], torch.dtype | None]
_WITHOUT_AUTOCAST = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, KEY))


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype is not torch.float64
        and value.device.type == layouts.DEVICE.type
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(each, dtype) for each in value]
    return value.to(dtype) if _is_eligible(value) else value


def _narrow(_: list[Any]) -> torch.dtype:
    return torch.get_autocast_dtype(layouts.DEVICE.type)


def _widest(values: list[Any]) -> torch.dtype:
    dtypes = {each.dtype for each in values if _is_eligible(each)}
    return _narrow(values) if dtypes <= {_narrow(values)} else torch.float32


def _unless_told(values: list[Any]) -> torch.dtype | None:
    return None if any(isinstance(each, torch.dtype) for each in values) else torch.float32


def _kernel(op: OpOverload, policy: _Policy) -> dispatch.OpKernel:
    @dispatch.unseen_by_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_WITHOUT_AUTOCAST):
            if dtype := policy([*args, *kwargs.values()]):
                args = tuple(_cast(each, dtype) for each in args)
                kwargs = {name: _cast(each, dtype) for name, each in kwargs.items()}
            return op(*args, **kwargs)

    return kernel


def _flex_attention(*args: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_WITHOUT_AUTOCAST):
        operands = (_cast(each, _narrow([])) for each in args[:3])
        return flex_attention(*operands, *args[3:])


def install_for_flex_attention() -> None:
    """Its kernels are kept in Python, apart from the dispatcher's. Torch 2.16 has its own."""
    key = getattr(torch._C.DispatchKey, KEY)
    if not flex_attention.has_kernel_for_dispatch_key(key):
        flex_attention.py_impl(key)(_flex_attention)
        flex_attention_backward.fallthrough(key)


_POLICIES: dict[str, _Policy] = {
    _IN_16_BITS: _narrow,
    _IN_32_BITS: lambda _: torch.float32,
    _IN_32_BITS_UNLESS_TOLD: _unless_told,
    _IN_THE_WIDEST: _widest,
}
KERNELS = {
    op: _kernel(op, policy)
    for names, policy in _POLICIES.items()
    for name in names.split()
    for op in dispatch.every_overload(name)
    if dispatch.has_kernel(op, "AutocastCUDA")
}
