"""Eager's rules for operands and results: devices, broadcasting, strides, overlaps and `out=`."""

import functools
import math
import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from slang_inductor.dtypes import DTYPES
from slang_inductor.errors import TargetError
from slang_inductor.runtime.buffers import reach, span
from slang_inductor.runtime.streamed import device as streamed

DEVICE = streamed.DEVICE
# Its sizes must be a plain tuple: torch 2.16 refuses a torch.Size.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]


def is_ours(tensor: Tensor) -> bool:
    return tensor.device == DEVICE


def mixed_devices(op: object, other: Tensor) -> TargetError:
    return TargetError(
        f"Expected all tensors to be on the same device, but {op} got some on {DEVICE} and some "
        f"on {other.device}. Move them with .to()."
    )


@functools.cache
def kernels_take(*dtypes: torch.dtype) -> bool:
    has_float64 = streamed.current().description.has_float64
    return all(each in DTYPES and (has_float64 or each is not torch.float64) for each in dtypes)


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return streamed.opened[0].memory.empty(shape, strides, dtype)


def dense_strides(shape: Sequence[int], order: Iterable[int] | None = None) -> tuple[int, ...]:
    """`order` lists the dimensions from the innermost.

    >>> dense_strides((2, 3, 4)), dense_strides((2, 3, 4), (1, 2, 0))
    ((12, 4, 1), (12, 1, 3))
    """
    strides, step = [0] * len(shape), 1
    for dimension in reversed(range(len(shape))) if order is None else order:
        strides[dimension] = step
        step *= shape[dimension] or 1
    return tuple(strides)


def strides_in(shape: Sequence[int], memory_format: torch.memory_format | None) -> tuple[int, ...]:
    if memory_format is None or memory_format is torch.contiguous_format:
        return dense_strides(shape)
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in any order."""
    if tensor.is_contiguous():
        return True
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def broadcast(shapes: Iterable[Sequence[int]]) -> tuple[int, ...]:
    result: list[int] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for at, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[at] not in (1, size):
                raise RuntimeError(
                    f"The size of tensor a ({result[at]}) must match the size of tensor b "
                    f"({size}) at non-singleton dimension {at}"
                )
            result[at] = result[at] if size == 1 else size
    return tuple(result)


def result_strides(shape: Sequence[int], operands: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Dimensions keep the order that they have in the first operand that tells them apart.

    >>> result_strides((2, 3), [(0, 1), (1, 2)])
    (1, 2)
    """

    def compare(first: int, second: int) -> int:
        for strides in operands:
            if strides[first] and strides[second]:
                if difference := strides[first] - strides[second]:
                    return difference
                if shape[first] > shape[second]:
                    return 1
        return 0

    order = [*reversed(range(len(shape)))]
    for moving in range(1, len(order)):
        for earlier in reversed(range(moving)):
            if (difference := compare(order[earlier], order[moving])) < 0:
                break
            if difference:
                order[earlier], order[moving], moving = order[moving], order[earlier], earlier
    return dense_strides(shape, order)


def refuse_repeats(written: Tensor) -> None:
    if any(n > 1 and not step for n, step in zip(written.shape, written.stride(), strict=True)):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a "
            "single memory location. Please clone() the tensor before performing the operation."
        )


def apart_from(written: Tensor, read: Tensor) -> Tensor:
    """A kernel's points run in no order, so it may read only the very elements that it writes."""
    if not share_storage(written, read):
        return read
    first, second = written.data_ptr(), read.data_ptr()
    if (first, *_layout(written)) == (second, *_layout(read)):
        return read
    is_apart = first + span(written) <= second or second + span(read) <= first
    return read if is_apart else read.clone()


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.itemsize


def resize_result(out: Tensor, shape: Sequence[int], strides: Sequence[int]) -> None:
    """Readies a tensor that was passed as `out=`."""
    if out.shape == tuple(shape):
        return
    if out.numel():
        warnings.warn(
            f"An output with one or more elements was resized since it had shape {[*out.shape]}, "
            f"which does not match the required output shape {[*shape]}.",
            stacklevel=2,
        )
    out.resize_(shape)
    if math.prod(shape) == reach(shape, strides):
        out.as_strided_(shape, strides)


@functools.cache
def integer_of_size(itemsize: int) -> torch.dtype:
    return {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[itemsize]
