"""Ops in terms of simpler ones, where torch's own decomposition would be hard to read in Slang."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Dims = list[int] | None


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, *shape: int) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _standardised(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    mean = x.mean(dims, keepdim=True)
    scale = ((x - mean).square().mean(dims, keepdim=True) + eps).rsqrt()
    return (x - mean) * scale, mean, scale


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    result, *statistics = _standardised(x, [*range(-len(shape), 0)], eps)
    return _affine(result, weight, bias, *shape), *statistics


def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes_and_eps: Any) -> Any:
    count, _, _, groups, eps = sizes_and_eps
    result, mean, scale = _standardised(x.reshape(count, groups, -1), [2], eps)
    result = _affine(result.view(x.shape), weight, bias, -1, *[1] * (x.dim() - 2))
    return result, mean[..., 0], scale[..., 0]


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    is_training, _, eps = rest
    channels = -1, *[1] * (x.dim() - 2)
    if is_training:  # As an instance norm is.
        result, *_ = _standardised(x, [0, *range(2, x.dim())], eps)
    else:
        result = (x - mean.view(channels)) * (variance.view(channels) + eps).rsqrt()
    return _affine(result, weight, bias, *channels), x.new_empty(0), x.new_empty(0)


def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _variance(x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    total = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    return total / (x.numel() // total.numel() - (1 if correction is None else correction))


def _norm(x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, **_: Any) -> Tensor:
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or [], keepdim)
    if order in (0, 1):
        return (x.abs() if order else (x != 0).to(x.dtype)).sum(dim, keepdim)
    total = (x.square() if order == 2 else x.abs() ** order).sum(dim, keepdim)
    return total.clamp(min=torch.finfo(torch.float32).tiny) ** (1 / order)  # Its slope at 0 is 0.


def _running(total: Callable[..., Tensor], x: Tensor, dim: int, **_: Any) -> Tensor:
    if not x.dim():
        return x.clone()
    ends = range(1, x.size(dim) + 1)
    return torch.cat([total(x.narrow(dim, 0, end), dim, keepdim=True) for end in ends], dim)


TABLE: dict[object, Callable[..., Any]] = {
    aten.native_layer_norm: _layer_norm,
    aten.native_group_norm: _group_norm,
    aten.native_batch_norm: _batch_norm,
    aten._softmax: _softmax,
    aten._log_softmax: _log_softmax,
    aten.var: _variance,
    aten.std: lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    aten.linalg_vector_norm: _norm,
    aten.cumsum: lambda *args, **kwargs: _running(torch.sum, *args, **kwargs),
    aten.cumprod: lambda *args, **kwargs: _running(torch.prod, *args, **kwargs),
    aten.dot: lambda a, b: (a * b).sum(),
    aten.mv: lambda a, b: (a @ b[:, None])[:, 0],
    aten.bmm: lambda a, b: torch.stack([*map(torch.mm, a, b)]),
}
