"""Tensors as the arguments of a shader that runs outside any graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Buffer(NamedTuple):
    tensor: torch.Tensor
    needed: bool
    """Whether what it holds now matters, as it does unless all of it gets written."""
    writes: bool


BoundShader = Callable[[Sequence[Buffer], Sequence[Any]], None]
"""Takes the shader's arguments: a tensor for each address, and then the numbers."""


def span(tensor: torch.Tensor) -> int:
    """The bytes from its first element to its last."""
    if not tensor.numel():
        return 0
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in pairs)) * tensor.itemsize
