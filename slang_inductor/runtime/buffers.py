"""The memory behind a tensor, and tensors as the arguments of a shader outside any graph."""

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
    return reach(tensor.shape, tensor.stride()) * tensor.itemsize


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first to the last.

    >>> reach((2, 3), (10, 1)), reach((2, 0), (10, 1))
    (13, 0)
    """
    total = 1
    for size, stride in zip(shape, strides, strict=True):
        if not size:
            return 0
        total += (size - 1) * stride
    return total


def distinct_elements(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repeats of a broadcast, since torch will not write to those."""
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        tensor = tensor.narrow(axis, 0, min(size, 1)) if stride == 0 else tensor
    return tensor
