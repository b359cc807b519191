"""Tensors such as `z.conj().imag`, whose memory holds the negative or conjugate of their value."""

import torch
from torch import Tensor


def resolved(tensor: Tensor) -> Tensor:
    """A kernel reads memory alone, so it gets a copy of the value, with the same strides."""
    if not (tensor.is_neg() or tensor.is_conj()):
        return tensor
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    with torch.no_grad():
        return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
